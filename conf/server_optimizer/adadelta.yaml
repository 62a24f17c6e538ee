# Adadelta on the pseudo-gradient, with the keys of optimizer=adadelta.
defaults: [/optimizer/adadelta@_here_]
lr: 1.0
