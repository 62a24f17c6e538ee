# FedAvg with a pull toward the global model (Li et al., 2020).
# name: FedProx
# symbols: {mu: μ}
defaults: [fedprox_schema]
mu: 0.01  # the loss gains (mu / 2) · ‖θ − w‖²
