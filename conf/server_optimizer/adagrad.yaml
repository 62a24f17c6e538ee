# Adagrad on the pseudo-gradient, with the keys of optimizer=adagrad.
# name: Adagrad
defaults: [/optimizer/adagrad@_here_]
lr: 0.01
