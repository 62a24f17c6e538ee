# FedAvg, and beside it a personal model that is pulled toward the global one (Li et al., 2021).
# name: Ditto
# symbols: {lam: λ}
# code: fl_experiments.algorithms.personal.ditto.Ditto
defaults: [ditto_schema]
lam: 0.1  # [at least 0] the personal model's loss gains (lam / 2) times its squared distance from the global model
