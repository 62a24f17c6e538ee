# A named regime: one rate throughout.
defaults: [regime]
regimes: [{start: 1, lr: 0.1}]
