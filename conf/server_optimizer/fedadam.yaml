# FedAdam (Reddi et al., 2021), without bias correction.
# name: FedAdam
# code: fl_experiments.optim.optimizers.FedAdam
defaults: [fedadam_schema]
lr: 0.01  # [float or null; at least 0]
betas: [0.9, 0.99]  # [at least 0 and below 1]
tau: 0.001  # [above 0] the adaptivity: added to √v, and v starts at its square
