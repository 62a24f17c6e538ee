# @package _global_
# NIID-Bench's protocol on Fashion-MNIST with a Dirichlet(0.5) split (Li et al., ICDE 2022).
defaults:
  - override /model: lenet
  - override /data: fashion_mnist
  - override /partition: dirichlet
rounds: 50
clients_per_round: 10
data: {val_fraction: 0}
partition: {clients: 10, alpha: 0.5, balance: true, min_rows: 10}
local: {epochs: 10, batch_size: 64}
optimizer: {lr: 0.01, momentum: 0.9, weight_decay: 1.0e-5}
checkpoint: {every: 1}
