# A linear warm-up, then cosines that each restart at the peak.
# code: fl_experiments.optim.schedules.WarmupCosineRestarts
defaults: [warmup_cosine_restarts_schema]
warmup: 5  # [at least 0] the tick at which the rate peaks
cycles: 2.0  # [above 0] how many
interval: round  # [round | batch] round, or batch in centralized training and replay
