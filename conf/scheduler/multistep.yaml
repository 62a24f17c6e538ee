# The rate is multiplied by gamma at the start of each listed tick.
defaults: [multistep_schema]
milestones: [50, 75]
gamma: 0.1
interval: round  # round, or batch in centralized training and replay
