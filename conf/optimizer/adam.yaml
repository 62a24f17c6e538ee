# torch's Adam, with its own names for the keys.
# name: Adam
defaults: [adam_schema]
lr: 0.001
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.0
amsgrad: false
decoupled_weight_decay: false
maximize: false
