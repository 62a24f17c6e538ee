# A linear warm-up, then the optimizer's rate.
defaults: [warmup_constant_schema]
warmup: 5  # the tick at which the rate peaks
interval: round  # round, or batch in centralized training and replay
