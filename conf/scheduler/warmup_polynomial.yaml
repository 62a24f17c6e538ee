# A linear warm-up, then a polynomial decay over the rest of the run.
defaults: [warmup_polynomial_schema]
warmup: 5  # the tick at which the rate peaks
power: 2.0
lr_end: 1.0e-7
interval: round  # round, or batch in centralized training and replay
