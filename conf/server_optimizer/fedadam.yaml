# FedAdam (Reddi et al., 2021), without bias correction.
# name: FedAdam
defaults: [fedadam_schema]
lr: 0.01
betas: [0.9, 0.99]
tau: 0.001  # the adaptivity: added to √v, and v starts at its square
