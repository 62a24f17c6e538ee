# A linear warm-up, then the optimizer's rate.
# code: fl_experiments.optim.schedules.WarmupConstant
defaults: [warmup_constant_schema]
warmup: 5  # [at least 0] the tick at which the rate peaks
interval: round  # [round | batch] round, or batch in centralized training and replay
