# @package _global_
# The FedProx paper's protocol on Synthetic(1, 1) (Li et al., MLSys 2020). Add stragglers.fraction=0.9 for its stragglers.
defaults:
  - override /model: linear
  - override /data: synthetic
rounds: 200
clients_per_round: 10
data: {test_fraction: 0.1, val_fraction: 0}
local: {epochs: 20, batch_size: 10}
optimizer: {lr: 0.01}
