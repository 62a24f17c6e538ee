# A linear warm-up, then a polynomial decay over the rest of the run.
# code: fl_experiments.optim.schedules.WarmupPolynomial
defaults: [warmup_polynomial_schema]
warmup: 5  # [at least 0] the tick at which the rate peaks
power: 2.0  # [above 0]
lr_end: 1.0e-7  # [at least 0]
interval: round  # [round | batch] round, or batch in centralized training and replay
