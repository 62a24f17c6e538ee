# @package _global_
# Ordinary training on the default split, with momentum and a rate that drops twice.
defaults:
  - override /algo: centralized
  - override /scheduler: multistep
rounds: 30
local: {batch_size: 32}
optimizer: {lr: 0.05, momentum: 0.9}
scheduler: {milestones: [15, 25]}
