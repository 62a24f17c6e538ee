# @package _global_
# Global and personal methods on Fashion-MNIST at two levels of skew. Each has the same rates to choose from.
defaults:
  - override /data: fashion_mnist
  - override /partition: dirichlet
  - override /scheduler: warmup_cosine
rounds: 20
clients_per_round: 10
partition: {clients: 40, min_rows: 40}
model: {hidden: [32]}
local: {epochs: 1, batch_size: 50}
scheduler: {warmup: 1}
eval: {every: 20, finetune_steps: 10}
report: {personal_apart: true}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algo: fedavg,fedprox
      partition.alpha: 0.1,1
      optimizer.lr: 0.03,0.1,0.3
      seed: 0,1,2
