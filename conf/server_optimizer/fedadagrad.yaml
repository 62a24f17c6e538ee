# FedAdagrad (Reddi et al., 2021).
# name: FedAdagrad
defaults: [fedadagrad_schema]
lr: 0.03
beta: 0.0  # the momentum
tau: 0.001  # the adaptivity: added to √v, and v starts at its square
