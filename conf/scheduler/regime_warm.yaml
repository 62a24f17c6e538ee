# A named regime: a gentle start, a high rate, and a low one with weight decay.
# name: Warm start
defaults: [regime]
regimes: [{start: 1, lr: 0.03}, {start: 10, lr: 0.3}, {start: 70, lr: 0.03, weight_decay: 0.0005}]
