# Personal: each client is pulled toward a mixture of the models that resemble its own (Huang et al., 2021).
# name: FedAMP
# symbols: {alpha: α, sigma: σ, lam: λ}
# code: fl_experiments.algorithms.personal.fedamp.FedAmp
defaults: [fedamp_schema]
alpha: 1.0  # [above 0] another model at the squared distance d has the weight (alpha / sigma) · exp(−d / sigma)
sigma: 1.0  # [above 0] the squared distance at which models stop resembling each other
lam: 1.0  # [at least 0] the loss gains (lam / (2 · alpha)) · ‖θ − mixture‖²
