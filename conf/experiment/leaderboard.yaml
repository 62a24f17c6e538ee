# @package _global_
# The leaderboard's setting on Fashion-MNIST, in which one method is tuned by successive halving and run on ten seeds.
defaults:
  - override /data: fashion_mnist
  - override /partition: dirichlet
  - override /scheduler: multistep
  - override /system: uniform
  - override /tuning: halving
rounds: 100
clients_per_round: 10
data: {labelled_fraction: 0.1}  # few rows to train on, so that the curves flatten soon; many to score on
partition: {clients: 50, alpha: 0.1, min_rows: 100}
model: {hidden: [32]}
local: {steps: 10, batch_size: 16}
eval: {every: 10}
scheduler: {milestones: [61, 81], gamma: 0.3}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optimizer.lr: 0.03,0.1,0.3
      seed: range(10)
