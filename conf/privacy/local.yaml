# Each client adds Gaussian noise to its clipped uploads.
# name: Local DP
# symbols: {epsilon: ε, delta: δ, noise: σ, clip: C}
defaults: [local_schema, _gaussian]
