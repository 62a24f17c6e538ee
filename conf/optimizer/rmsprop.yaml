# torch's RMSprop, with its own names for the keys.
# name: RMSprop
defaults: [rmsprop_schema]
lr: 0.001
alpha: 0.99
eps: 1.0e-8
momentum: 0.0
centered: false
weight_decay: 0.0
maximize: false
