# @package _global_
# A character LSTM on lines of Shakespeare with roles as clients, with scheduled sampling and privacy metrics.
# Set data.path to a table with the columns role and text.
defaults:
  - override /data: text
rounds: 100
data: {text: text, client: role, lookalikes: keep}
local: {batch_size: 16, max_samples: 4000, clip_norm: 1.0}
weighting: processed
optimizer: {lr: 1.0}
scheduled_sampling: {initial: 0.0, final: 0.05, start: 80, end: 100}
token_privacy: {extraction: true, leakage: true}
eval: {every: 20, batch_size: 128}
