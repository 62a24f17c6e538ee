# Adam on the pseudo-gradient, with the keys of optimizer=adam.
defaults: [/optimizer/adam@_here_]
lr: 0.01
