# torch's Adam, with its own names for the keys.
# name: Adam
# code: torch.optim.Adam
defaults: [adam_schema]
lr: 0.001  # [float or null; at least 0]
betas: [0.9, 0.999]  # [at least 0 and below 1]
eps: 1.0e-8  # [above 0]
weight_decay: 0.0  # [at least 0]
amsgrad: false
decoupled_weight_decay: false
maximize: false
