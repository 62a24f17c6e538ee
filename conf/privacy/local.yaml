# Each client adds Gaussian noise to its clipped uploads.
# name: Local DP
# symbols: {epsilon: ε, delta: δ, noise: σ, clip: C}
# code: fl_experiments.parts.privacy.gaussian.LocalPrivacy
defaults: [local_schema, _gaussian]
