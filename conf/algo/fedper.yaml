# The last layers stay with their client (Arivazhagan et al., 2019).
# name: FedPer
defaults: [fedper_schema]
personal_layers: 1  # how many of the layers with trainable tensors
