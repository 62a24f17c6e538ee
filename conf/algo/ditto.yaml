# FedAvg, and beside it a personal model that is pulled toward the global one (Li et al., 2021).
# name: Ditto
# symbols: {lam: λ}
defaults: [ditto_schema]
lam: 0.1  # the pull's strength, λ
