# Normalisation layers stay with their client (Li et al., 2021).
# name: FedBN
# code: fl_experiments.algorithms.personal.fedbn.FedBn
defaults: [fedbn_schema]
