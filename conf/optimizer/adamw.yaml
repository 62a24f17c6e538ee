# torch's AdamW, with its own names for the keys.
# name: AdamW
# code: fl_experiments.optim.optimizers.adamw
defaults: [adamw_schema]
lr: 0.001  # [float or null; at least 0]
betas: [0.9, 0.999]  # [at least 0 and below 1]
eps: 1.0e-8  # [above 0]
weight_decay: 0.01  # [at least 0]
amsgrad: false
correct_bias: true  # false leaves out the bias correction, as BERT was trained
maximize: false
