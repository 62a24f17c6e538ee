# Dynamic regularisation (Acar et al., 2021).
defaults: [feddyn_schema]
alpha: 0.1  # the regulariser's strength
