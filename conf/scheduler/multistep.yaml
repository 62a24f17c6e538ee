# The rate is multiplied by gamma at the start of each listed tick.
# code: fl_experiments.optim.schedules.MultiStep
defaults: [multistep_schema]
milestones: [50, 75]  # [at least 1]
gamma: 0.1  # [above 0]
interval: round  # [round | batch] round, or batch in centralized training and replay
