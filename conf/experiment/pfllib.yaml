# @package _global_
# PFLlib's protocol for personal methods on Fashion-MNIST (Zhang et al.). Choose the method with algo.
defaults:
  - override /model: cnn
  - override /data: fashion_mnist
  - override /partition: dirichlet
rounds: 2000
clients_per_round: 20
data: {val_fraction: 0.125}  # leaves 52,500 training rows, as many as 75% of all 70,000
partition: {clients: 20, alpha: 0.1, balance: true, min_rows: 40}
augment: {mean: [0.5], std: [0.5]}
model: {padded: false}
local: {epochs: 1, batch_size: 10}
optimizer: {lr: 0.005}
