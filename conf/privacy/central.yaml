# The server adds Gaussian noise to the sum of clipped uploads.
# name: Central DP
# symbols: {epsilon: ε, delta: δ, noise: σ, clip: C}
# code: fl_experiments.parts.privacy.gaussian.CentralPrivacy
defaults: [central_schema, _gaussian]
clip_quantile: null  # [float; above 0 and below 1; tuned] adapt the clip, from `clip` on, so that this share of the clients is not clipped; null keeps it
clip_rate: 0.2  # [above 0 and at most 1; tuned] the rate of an adaptive clip, in its logarithm
count_noise: null  # [float; at least 0; tuned] the standard deviation of the noise on its count of clients; null: clients_per_round / 20
