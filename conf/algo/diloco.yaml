# Clients run AdamW and keep its state, and the server has Nesterov's momentum (Douillard et al., 2023).
# name: DiLoCo
# code: fl_experiments.algorithms.global_model.diloco.DiLoCo
defaults:
  - diloco_schema
  - override /optimizer@_global_.optimizer: adamw
  - override /server_optimizer@_global_.server_optimizer: nesterov
