# torch's Adagrad, with its own names for the keys.
# name: Adagrad
# code: torch.optim.Adagrad
defaults: [adagrad_schema]
lr: 0.01  # [float or null; at least 0]
lr_decay: 0.0  # [at least 0]
initial_accumulator_value: 0.0  # [at least 0]
eps: 1.0e-10  # [above 0]
weight_decay: 0.0  # [at least 0]
maximize: false
