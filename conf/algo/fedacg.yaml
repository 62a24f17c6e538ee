# Clients start where the server's momentum points (Kim et al., 2024). The authors' code has weighting=uniform.
# name: FedACG
# symbols: {mu: μ, lam: λ}
# code: fl_experiments.algorithms.global_model.fedacg.FedAcg
defaults: [fedacg_schema]
mu: 0.002  # [at least 0] the loss gains (mu / 2) times the squared distance from that start
lam: 0.85  # [at least 0 and below 1] the server's momentum
