# FedAvg with a pull toward the global model (Li et al., 2020).
# name: FedProx
# symbols: {mu: μ}
# code: fl_experiments.algorithms.global_model.fedprox.FedProx
defaults: [fedprox_schema]
mu: 0.01  # [at least 0] the loss gains (mu / 2) · ‖θ − w‖²
