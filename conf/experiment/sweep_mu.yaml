# @package _global_
# FedAvg against FedProx at four strengths, on the synthetic clients of its paper, which differ much and work long.
defaults:
  - fedprox_synthetic
  - _self_
rounds: 50
data: {val_fraction: 0.1}
eval: {every: 5}
report: {rows: [algo, algo.mu]}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algo: fedavg,fedprox
      algo.mu: 0.01,0.1,1,10
      seed: 0,1,2,3,4
