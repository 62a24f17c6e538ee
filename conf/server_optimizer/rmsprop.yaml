# RMSprop on the pseudo-gradient, with the keys of optimizer=rmsprop.
# name: RMSprop
defaults: [/optimizer/rmsprop@_here_]
lr: 0.001
