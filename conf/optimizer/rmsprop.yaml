# torch's RMSprop, with its own names for the keys.
# name: RMSprop
# code: torch.optim.RMSprop
defaults: [rmsprop_schema]
lr: 0.001  # [float or null; at least 0]
alpha: 0.99  # [from 0 to 1]
eps: 1.0e-8  # [above 0]
momentum: 0.0  # [at least 0 and below 1]
centered: false
weight_decay: 0.0  # [at least 0]
maximize: false
