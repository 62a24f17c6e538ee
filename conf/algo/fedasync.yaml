# Asynchronous: the server mixes in each client's model as it arrives (Xie et al., 2019).
# name: FedAsync
# symbols: {alpha: α, mu: μ}
defaults: [fedasync_schema, _asynchronous]
alpha: 0.6  # the share of a fresh model in the mixture
mu: 0.005  # FedProx's pull toward the downloaded model
