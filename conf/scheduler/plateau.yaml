# torch's ReduceLROnPlateau on select.metric. Its patience counts evaluations.
defaults: [plateau_schema]
factor: 0.5
patience: 10
threshold: 0.0001
threshold_mode: rel
cooldown: 0
min_lr: 0.0
