# @package _global_
# FedAvg against FedProx at three strengths, on clients that differ much and work long.
defaults:
  - override /partition: dirichlet
partition: {alpha: 0.1}
local: {epochs: 5}
rounds: 50
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algo: fedavg,fedprox
      algo.mu: 0.01,0.1,1
      seed: 0,1,2
