# @package _global_
# FedLabels at three temperatures, against FedAvg on the same labelled tenth of the rows.
data: {labelled_fraction: 0.1}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algo: fedavg,fedlabels
      algo.temperature: 0.5,1,2
      seed: 0,1,2
