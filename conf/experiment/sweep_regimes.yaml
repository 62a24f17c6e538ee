# @package _global_
# The named learning-rate regimes, for FedAvg and FedProx.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scheduler: regime_steady,regime_drops,regime_warm
      algo: fedavg,fedprox
      seed: 0,1,2
