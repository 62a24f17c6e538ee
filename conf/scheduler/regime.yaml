# Rates by hand. They replace the optimizer's lr, and persistent momentum is wiped when a regime starts.
# code: fl_experiments.optim.schedules.Regime
defaults: [regime_schema]
regimes: [{start: 1, lr: 0.1}, {start: 50, lr: 0.01}]  # [list of _regime_item] each may also have a weight_decay
interval: round  # [round | batch] round, or batch in centralized training and replay
