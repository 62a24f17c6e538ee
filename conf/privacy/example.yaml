# DP-SGD at each client: Poisson batches, a clip for each row's gradient, and Gaussian noise in every step.
# name: DP-SGD
# symbols: {epsilon: ε, delta: δ, noise: σ, clip: C}
# code: fl_experiments.parts.privacy.gaussian.ExamplePrivacy
defaults: [example_schema, _gaussian]
