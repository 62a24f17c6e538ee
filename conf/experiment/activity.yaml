# @package _global_
# An LSTM labels each sensor reading of UCI data set 427, with truncated BPTT. Set data.path.
defaults:
  - override /data: sequences
  - override /optimizer: adam
  - override /scheduler: regime
rounds: 40
data: {sequence: trial, label: activity, drop: [seconds]}
partition: {clients: 8}
local: {batch_size: 4, clip_norm: 1.0}
bptt: {mode: streaming, length: 100}
scheduler: {regimes: [{start: 1, lr: 0.01}, {start: 30, lr: 0.002}]}
params: {lr_scale: [{match: output, scale: 2.0}]}
eval: {every: 2}
