# A linear warm-up, then a linear decay over the rest of the run.
defaults: [warmup_linear_schema]
warmup: 5  # the tick at which the rate peaks
interval: round  # round, or batch in centralized training and replay
