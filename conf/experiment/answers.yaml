# @package _global_
# Federated LoRA on FLAN-T5, scored by its generated answers. Set data.path to a table of prompts and responses.
defaults:
  - override /model: hf_seq2seq
  - override /data: text
  - override /optimizer: adamw
rounds: 6
clients_per_round: 2
model: {name: google/flan-t5-small, lora: {rank: 8}}
data: {prompt: prompt, response: response}
local: {steps: 6, batch_size: 8}
optimizer: {lr: 3.0e-3}
eval: {every: 6, generate: true}
