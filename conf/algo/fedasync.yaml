# Asynchronous: the server mixes in each client's model as it arrives (Xie et al., 2019).
# name: FedAsync
# symbols: {alpha: α, mu: μ}
# code: fl_experiments.algorithms.buffered.fedasync.FedAsync
defaults: [fedasync_schema, _asynchronous]
alpha: 0.6  # [above 0 and at most 1] the share of a fresh model in the mixture
mu: 0.005  # [at least 0] FedProx's pull toward the downloaded model
