# The rate is multiplied by gamma every step_size ticks.
# code: fl_experiments.optim.schedules.Step
defaults: [step_schema]
step_size: 30  # [at least 1]
gamma: 0.1  # [above 0]
interval: round  # [round | batch] round, or batch in centralized training and replay
