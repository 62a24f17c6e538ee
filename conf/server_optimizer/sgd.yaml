# SGD at rate 1 is FedAvg; with momentum it is FedAvgM.
# name: SGD
defaults: [/optimizer/sgd@_here_]
lr: 1.0
