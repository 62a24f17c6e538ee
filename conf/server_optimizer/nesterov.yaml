# SGD with Nesterov's momentum, at the values of DiLoCo.
# name: Nesterov
defaults: [/optimizer/sgd@_here_]
lr: 0.7
momentum: 0.9
nesterov: true
