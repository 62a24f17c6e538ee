# FedAdagrad (Reddi et al., 2021).
# name: FedAdagrad
# code: fl_experiments.optim.optimizers.FedAdagrad
defaults: [fedadagrad_schema]
lr: 0.03  # [float or null; at least 0]
beta: 0.0  # [at least 0 and below 1] the momentum
tau: 0.001  # [above 0] the adaptivity: added to √v, and v starts at its square
