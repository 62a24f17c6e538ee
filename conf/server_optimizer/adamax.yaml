# Adamax on the pseudo-gradient, with the keys of optimizer=adamax.
defaults: [/optimizer/adamax@_here_]
lr: 0.01
