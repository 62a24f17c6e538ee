# Dynamic regularisation (Acar et al., 2021).
# name: FedDyn
# symbols: {alpha: α}
# code: fl_experiments.algorithms.global_model.feddyn.FedDyn
defaults: [feddyn_schema]
alpha: 0.1  # [above 0] the regulariser's strength
