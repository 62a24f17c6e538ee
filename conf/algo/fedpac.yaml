# Personal: aligned features, and for each client a mixture of the cohort's heads (Xu et al., 2023).
# name: FedPAC
# symbols: {lam: λ}
# code: fl_experiments.algorithms.personal.fedpac.FedPac
defaults: [fedpac_schema]
lam: 1.0  # [at least 0] the body's loss gains lam times the mean squared distance of the features from their class's prototype
head_epochs: 1  # [at least 1] passes over a client's rows in which only the head trains
head_lr: 0.1  # [at least 0] the learning rate of those passes, which follows no schedule
