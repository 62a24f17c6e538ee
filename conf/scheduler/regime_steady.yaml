# A named regime: one rate throughout.
# name: Steady
defaults: [regime]
regimes: [{start: 1, lr: 0.1}]
