# The last layers stay with their client (Arivazhagan et al., 2019).
# name: FedPer
# code: fl_experiments.algorithms.personal.fedper.FedPer
defaults: [fedper_schema]
personal_layers: 1  # [at least 0] how many of the last trainable layers stay with the client
