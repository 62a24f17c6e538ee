# The rate is multiplied by gamma every step_size ticks.
defaults: [step_schema]
step_size: 30
gamma: 0.1
interval: round  # round, or batch in centralized training and replay
