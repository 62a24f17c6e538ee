# A linear rise to the peak, flat, a geometric decay to the floor, flat. It replaces the optimizer's lr.
defaults: [ramp_decay_schema]
peak_lr: 0.2
floor_lr: 0.01
ramp_end: 10  # the first tick at the peak
decay_start: 50  # the last tick at the peak
decay_end: 100  # the first tick at the floor
interval: round  # round, or batch in centralized training and replay
