# AdamW on the pseudo-gradient, with the keys of optimizer=adamw.
# name: AdamW
defaults: [/optimizer/adamw@_here_]
lr: 0.01
