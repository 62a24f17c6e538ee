# torch's Adadelta, with its own names for the keys.
# name: Adadelta
defaults: [adadelta_schema]
lr: 1.0
rho: 0.9
eps: 1.0e-6
weight_decay: 0.0
maximize: false
