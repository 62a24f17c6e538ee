# The rate is multiplied by gamma after every tick.
defaults: [exponential_schema]
gamma: 0.99
interval: round  # round, or batch in centralized training and replay
