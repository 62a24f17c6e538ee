# @package _global_
# A whole study: four methods on two splits of digits, each tuned on validation data, over five seeds.
defaults:
  - override /partition: dirichlet
rounds: 30
clients_per_round: 5
local: {epochs: 2}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algo: fedavg,fedprox,scaffold,feddyn
      partition.alpha: 0.1,1
      optimizer.lr: 0.03,0.1,0.3,1
      seed: 0,1,2,3,4
