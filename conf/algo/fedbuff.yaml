# Asynchronous: the server steps whenever a buffer of uploads is full (Nguyen et al., 2022).
# name: FedBuff
# symbols: {mu: μ, buffer: K}
# code: fl_experiments.algorithms.buffered.fedbuff.FedBuff
defaults: [fedbuff_schema, _asynchronous]
buffer: 5  # [from 1 to 1000000] uploads in a round; keep it below clients_per_round, which is the number of clients at work
mu: 0.0  # [at least 0] FedProx's pull toward the downloaded model
