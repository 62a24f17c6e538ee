# torch's SGD, with its own names for the keys.
# name: SGD
# code: torch.optim.SGD
defaults: [sgd_schema]
lr: 0.1  # [float or null; at least 0]
momentum: 0.0  # [at least 0 and below 1]
dampening: 0.0  # [from 0 to 1]
nesterov: false
weight_decay: 0.0  # [at least 0]
maximize: false
