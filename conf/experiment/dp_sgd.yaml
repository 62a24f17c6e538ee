# @package _global_
# DP-SGD on Fashion-MNIST within ε = 3 per example (Tramèr and Boneh, ICLR 2021). Their noise gives ε = 2.6 here,
# since dp-accounting converts from Rényi divergences more tightly than they did.
defaults:
  - override /algo: centralized
  - override /model: tanh_cnn
  - override /data: fashion_mnist
  - override /privacy: example
rounds: 40
data: {val_fraction: 0}
local: {steps: 29, batch_size: 2048}  # the paper's epoch leaves out the short last batch
optimizer: {lr: 4, momentum: 0.9}
privacy: {clip: 0.1, noise: 2.15, delta: 1.0e-5}
