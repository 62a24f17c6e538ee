# @package _global_
# PFL-MoE's baseline without federation: each client trains LeNet alone for 100 epochs, here ten to a round.
defaults:
  - override /algo: local
  - override /model: lenet
  - override /data: fashion_mnist
  - override /partition: dirichlet
  - override /optimizer: adam
rounds: 10
clients_per_round: 100
data: {val_fraction: 0}
partition: {clients: 100, alpha: 0.5}
augment: {pad: 3, mirror: true, mean: [0.1307], std: [0.3081]}
local: {epochs: 10, batch_size: 64}
optimizer: {lr: 0.001}
