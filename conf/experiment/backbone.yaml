# @package _global_
# Federated fine-tuning of a ResNet-18 that was trained on ImageNet, on small images.
defaults:
  - override /model: hf_image_classifier
  - override /data: fashion_mnist
  - override /optimizer: sgd
rounds: 8
clients_per_round: 3
model: {name: microsoft/resnet-18, size: 64}
local: {epochs: 1, batch_size: 32}
optimizer: {lr: 0.01}
eval: {every: 4}
