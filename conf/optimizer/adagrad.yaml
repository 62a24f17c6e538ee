# torch's Adagrad, with its own names for the keys.
# name: Adagrad
defaults: [adagrad_schema]
lr: 0.01
lr_decay: 0.0
initial_accumulator_value: 0.0
eps: 1.0e-10
weight_decay: 0.0
maximize: false
