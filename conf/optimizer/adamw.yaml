# torch's AdamW, with its own names for the keys.
# name: AdamW
defaults: [adamw_schema]
lr: 0.001
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.01
amsgrad: false
correct_bias: true  # false leaves out the bias correction, as BERT was trained
maximize: false
