# @package _global_
# FL-Simulator's protocol (Sun et al., ICLR 2023): CIFAR-10 and a ResNet-18 with GroupNorm. It needs a GPU.
defaults:
  - override /model: resnet
  - override /data: cifar10
  - override /partition: dirichlet
  - override /scheduler: exponential
rounds: 1000
clients_per_round: 10
weighting: uniform
data: {val_fraction: 0}
partition: {clients: 100, alpha: 0.1, equal_sizes: true}
augment: {pad: 4, mirror: true, mean: [0.491, 0.482, 0.447], std: [0.247, 0.243, 0.262]}
model: {depth: 18, norm: group, stem: imagenet}  # torchvision's, also on these small images
local: {epochs: 5, batch_size: 50, clip_norm: 10}
optimizer: {lr: 0.1, weight_decay: 1.0e-3}
scheduler: {gamma: 0.998}
eval: {every: 10}
