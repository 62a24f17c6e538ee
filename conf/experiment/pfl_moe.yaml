# @package _global_
# FedAvg with LeNet on Fashion-MNIST, then fine-tuned by each client, after PFL-MoE (Guo et al., 2021).
defaults:
  - override /model: lenet
  - override /data: fashion_mnist
  - override /partition: dirichlet
rounds: 1000
clients_per_round: 10
weighting: uniform
data: {val_fraction: 0}
partition: {clients: 100, alpha: 0.5}
augment: {pad: 3, mirror: true, mean: [0.1307], std: [0.3081]}
local: {epochs: 5, batch_size: 10}
optimizer: {lr: 0.01, momentum: 0.5}
eval: {every: 1000, finetune_steps: 300}
