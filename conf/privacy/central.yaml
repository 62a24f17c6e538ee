# The server adds Gaussian noise to the sum of clipped uploads.
# name: Central DP
# symbols: {epsilon: ε, delta: δ, noise: σ, clip: C}
defaults: [central_schema, _gaussian]
clip_quantile: null  # adapt the clip, from `clip` on, so that this share of the clients is not clipped; null keeps it
clip_rate: 0.2  # the rate of an adaptive clip, in its logarithm
count_noise: null  # the standard deviation of the noise on its count of clients; null: clients_per_round / 20
