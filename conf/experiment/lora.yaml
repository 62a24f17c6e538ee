# @package _global_
# Federated LoRA on distilgpt2, with Shakespeare's roles as clients. Set data.path.
defaults:
  - override /model: hf_causal_lm
  - override /data: text
  - override /optimizer: adamw
rounds: 8
clients_per_round: 4
model: {name: distilbert/distilgpt2, lora: {rank: 8}}
data: {text: text, client: role, lookalikes: keep, val_fraction: 0.02, test_fraction: 0.02}
local: {steps: 4, batch_size: 8}
optimizer: {lr: 2.0e-3}
eval: {every: 4}
