# @package _global_
# HeteroFL on MNIST with IID clients (Diao et al., ICLR 2021). model.rate is the largest rate, and algo.widths are
# shares of it. Every client has all classes, so masking them would change nothing.
defaults:
  - override /algo: heterofl_mnist
  - override /model: heterofl_conv
  - override /data: mnist
  - override /partition: iid
  - override /scheduler: multistep
rounds: 200
clients_per_round: 10
data: {val_fraction: 0}
partition: {clients: 100}
augment: {mean: [0.1307], std: [0.3081]}
local: {epochs: 5, batch_size: 10, clip_norm: 1}
optimizer: {lr: 0.01, momentum: 0.9, weight_decay: 5.0e-4}
scheduler: {milestones: [101]}  # after 100 rounds
eval: {every: 50}
