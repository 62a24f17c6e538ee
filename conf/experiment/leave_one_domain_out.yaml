# @package _global_
# Each domain is a client, and is left out of training in turn. Set data.path to folders DOMAIN/CLASS/IMAGE, as PACS has.
defaults:
  - override /model: hf_image_classifier
  - override /data: images
rounds: 40
clients_per_round: null
data: {holdout_clients: each, size: 224, channels: 3, test_fraction: 0}
augment: {pad: 16, mirror: true}
model: {name: microsoft/resnet-18, save_base: false}
local: {epochs: 1, batch_size: 32}
optimizer: {lr: 0.001, momentum: 0.9, weight_decay: 5.0e-4}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
