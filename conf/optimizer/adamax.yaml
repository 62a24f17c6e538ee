# torch's Adamax, with its own names for the keys.
# name: Adamax
defaults: [adamax_schema]
lr: 0.002
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.0
maximize: false
