# A linear warm-up, then a cosine over the rest of the run.
# code: fl_experiments.optim.schedules.WarmupCosine
defaults: [warmup_cosine_schema]
warmup: 5  # [at least 0] the tick at which the rate peaks
cycles: 0.5  # [above 0] 0.5 falls once from the peak
interval: round  # [round | batch] round, or batch in centralized training and replay
