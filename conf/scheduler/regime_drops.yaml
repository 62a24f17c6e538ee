# A named regime: a high rate that drops twice.
# name: Two drops
defaults: [regime]
regimes: [{start: 1, lr: 0.3}, {start: 40, lr: 0.1}, {start: 80, lr: 0.03}]
