# Client-level momentum: each local step mixes in the last round's direction (Xu et al., 2021).
# name: FedCM
# symbols: {alpha: α}
# code: fl_experiments.algorithms.global_model.fedcm.FedCm
defaults: [fedcm_schema]
alpha: 0.1  # [above 0 and at most 1] a step is alpha times the gradient plus 1 − alpha times that direction; 1 is FedAvg
