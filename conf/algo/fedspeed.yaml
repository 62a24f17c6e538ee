# FedDyn with sharpness-aware local steps (Sun et al., 2023).
# name: FedSpeed
# symbols: {alpha: α, rho: ρ}
# code: fl_experiments.algorithms.global_model.fedspeed.FedSpeed
defaults: [fedspeed_schema]
alpha: 0.1  # [above 0] the regulariser's strength
rho: 0.1  # [at least 0] each step takes the gradient at the point that lies this far uphill; 0 is FedDyn
