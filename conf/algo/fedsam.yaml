# FedAvg with sharpness-aware local steps, for any optimizer (Qu et al., 2022).
# name: FedSAM
# symbols: {rho: ρ}
defaults: [fedsam_schema]
rho: 0.1  # each step takes the gradient at the point that lies so far uphill
