# @package _global_
# Federated masked-language modelling with LoRA on DistilBERT, with Shakespeare's roles as clients. Set data.path.
defaults:
  - lora
  - override /model: hf_masked_lm
  - _self_
model: {name: distilbert/distilbert-base-uncased, lora: {targets: [q_lin, v_lin]}}
