# Adam on the pseudo-gradient, with the keys of optimizer=adam.
# name: Adam
defaults: [/optimizer/adam@_here_]
lr: 0.01
