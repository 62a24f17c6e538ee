# A linear rise to the peak, flat, a geometric decay to the floor, flat. It replaces the optimizer's lr.
# code: fl_experiments.optim.schedules.RampDecay
defaults: [ramp_decay_schema]
peak_lr: 0.2  # [above 0]
floor_lr: 0.01  # [above 0]
ramp_end: 10  # [at least 0] the first tick at the peak
decay_start: 50  # [at least 0] the last tick at the peak
decay_end: 100  # [at least 1] the first tick at the floor
interval: round  # [round | batch] round, or batch in centralized training and replay
