# A linear warm-up, then a linear decay over the rest of the run.
# code: fl_experiments.optim.schedules.WarmupLinear
defaults: [warmup_linear_schema]
warmup: 5  # [at least 0] the tick at which the rate peaks
interval: round  # [round | batch] round, or batch in centralized training and replay
