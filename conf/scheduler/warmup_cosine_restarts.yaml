# A linear warm-up, then cosines that each restart at the peak.
defaults: [warmup_cosine_restarts_schema]
warmup: 5  # the tick at which the rate peaks
cycles: 2.0  # how many
interval: round  # round, or batch in centralized training and replay
