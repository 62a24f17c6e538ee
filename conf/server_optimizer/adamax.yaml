# Adamax on the pseudo-gradient, with the keys of optimizer=adamax.
# name: Adamax
defaults: [/optimizer/adamax@_here_]
lr: 0.01
