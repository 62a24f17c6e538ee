# @package _global_
# FedLabels at five temperatures against FedAvg, on digits with scarce, skewed labels.
defaults:
  - fedlabels_digits
  - _self_
report: {rows: [algo, algo.temperature]}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algo: fedavg,fedlabels
      algo.temperature: 0.25,0.5,1,2,4
      seed: 0,1,2,3,4
