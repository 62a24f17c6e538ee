# Clients start where the server's momentum points (Kim et al., 2024). The authors' code has weighting=uniform.
# name: FedACG
# symbols: {mu: μ, lam: λ}
defaults: [fedacg_schema]
mu: 0.002  # the loss gains (mu / 2) times the squared distance from that start
lam: 0.85  # the server's momentum
