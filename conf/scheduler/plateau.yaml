# torch's ReduceLROnPlateau on select.metric. Its patience counts evaluations.
# code: fl_experiments.optim.schedules.Plateau
defaults: [plateau_schema]
factor: 0.5  # [above 0 and below 1]
patience: 10  # [at least 0]
threshold: 0.0001  # [at least 0]
threshold_mode: rel  # [rel | abs]
cooldown: 0  # [at least 0]
min_lr: 0.0  # [at least 0]
