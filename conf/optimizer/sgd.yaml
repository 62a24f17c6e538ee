# torch's SGD, with its own names for the keys.
# name: SGD
defaults: [sgd_schema]
lr: 0.1
momentum: 0.0
dampening: 0.0
nesterov: false
weight_decay: 0.0
maximize: false
