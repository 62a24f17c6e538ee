# Normalisation layers stay with their client (Li et al., 2021).
defaults: [fedbn_schema]
