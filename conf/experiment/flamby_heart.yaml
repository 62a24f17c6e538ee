# @package _global_
# FLamby's protocol for Fed-Heart-Disease (Ogier du Terrail et al., NeurIPS 2022). Set data.path.
defaults:
  - override /model: linear
  - override /data: flamby_heart
rounds: 15
data: {val_fraction: 0}
local: {steps: 100, batch_size: 4}
optimizer: {lr: 0.001}
