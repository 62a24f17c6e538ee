# @package _global_
# Power-of-Choice on Fashion-MNIST, as peng-ju/Power-of-Choice reproduces it. Its baseline is sampler=by_size.
defaults:
  - override /data: fashion_mnist
  - override /partition: dirichlet
  - override /sampler: power_of_choice
  - override /scheduler: multistep
rounds: 400
clients_per_round: 3
weighting: uniform
data: {val_fraction: 0}
partition: {clients: 100, alpha: 2, balance: true, min_rows: 10}
augment: {mean: [0.1307], std: [0.3081]}
model: {hidden: [64, 30], dropout: 0.5, dropout_last_only: true}
local: {steps: 30, batch_size: 64}
optimizer: {lr: 0.0005, weight_decay: 1.0e-3}
scheduler: {milestones: [151, 301], gamma: 0.5}
