# The rate is multiplied by gamma after every tick.
# code: fl_experiments.optim.schedules.Exponential
defaults: [exponential_schema]
gamma: 0.99  # [above 0]
interval: round  # [round | batch] round, or batch in centralized training and replay
