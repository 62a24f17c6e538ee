# Normalisation layers stay with their client (Li et al., 2021).
# name: FedBN
defaults: [fedbn_schema]
