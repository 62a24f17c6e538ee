# FedAvg with sharpness-aware local steps, for any optimizer (Qu et al., 2022).
# name: FedSAM
# symbols: {rho: ρ}
# code: fl_experiments.algorithms.global_model.fedsam.FedSam
defaults: [fedsam_schema]
rho: 0.1  # [at least 0] each step takes the gradient at the point that lies this far uphill
