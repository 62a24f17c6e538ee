# A linear warm-up, then a cosine over the rest of the run.
defaults: [warmup_cosine_schema]
warmup: 5  # the tick at which the rate peaks
cycles: 0.5  # 0.5 falls once from the peak
interval: round  # round, or batch in centralized training and replay
