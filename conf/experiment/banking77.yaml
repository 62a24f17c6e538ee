# @package _global_
# Federated fine-tuning of the upper half of a small encoder on Banking77. Set data.path and data.test_path.
defaults:
  - override /model: hf_classifier
  - override /data: text
  - override /partition: iid
  - override /optimizer: adamw
  - override /scheduler: warmup_linear
rounds: 10
clients_per_round: 2
model: {name: sentence-transformers/all-MiniLM-L6-v2}
data: {text: text, label: category, max_length: 32, val_fraction: 0.05}
partition: {clients: 10}
local: {steps: 25, batch_size: 16}
optimizer: {lr: 2.0e-4}
scheduler: {warmup: 1}
params:
  lr_scale: [{match: net.classifier, scale: 50.0}, {match: net.bert.pooler, scale: 5.0}]
  freeze: [net.bert.embeddings, "net.bert.encoder.layer.[012]"]
eval: {every: 10, batch_size: 64}
