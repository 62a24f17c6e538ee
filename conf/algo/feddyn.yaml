# Dynamic regularisation (Acar et al., 2021).
# name: FedDyn
# symbols: {alpha: α}
defaults: [feddyn_schema]
alpha: 0.1  # the regulariser's strength
