# @package _global_
# The named learning-rate regimes, on skewed clients of which few train in a round, so that a steady rate stays noisy.
defaults:
  - override /partition: dirichlet
clients_per_round: 4
partition: {alpha: 0.1}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scheduler: regime_steady,regime_drops,regime_warm
      seed: 0,1,2,3,4
