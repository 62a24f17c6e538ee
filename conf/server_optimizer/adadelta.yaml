# Adadelta on the pseudo-gradient, with the keys of optimizer=adadelta.
# name: Adadelta
defaults: [/optimizer/adadelta@_here_]
lr: 1.0
