# @package _global_
# Federated instruction tuning of a small chat model through LoRA. Set data.path to a table of prompts and responses.
defaults:
  - override /model: hf_causal_lm
  - override /data: text
  - override /optimizer: adamw
rounds: 4
clients_per_round: 2
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 8}, save_base: false}
data: {prompt: prompt, response: response}
local: {steps: 4, batch_size: 4}
optimizer: {lr: 3.0e-3}
eval: {every: 4}
