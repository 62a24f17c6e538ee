# torch's Adadelta, with its own names for the keys.
# name: Adadelta
# code: torch.optim.Adadelta
defaults: [adadelta_schema]
lr: 1.0  # [float or null; at least 0]
rho: 0.9  # [from 0 to 1]
eps: 1.0e-6  # [above 0]
weight_decay: 0.0  # [at least 0]
maximize: false
