# @package _global_
# IFCA against one shared model and purely local ones, on digits that four groups of clients see at four rotations.
defaults:
  - override /partition: iid
  - override /shift: rotation
rounds: 40
clients_per_round: 20
optimizer: {lr: 0.3}
eval: {every: 10}
report: {rows: [algo, algo.clusters]}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algo: fedavg,local,ifca
      algo.clusters: 4,8
      seed: 0,1,2,3,4
