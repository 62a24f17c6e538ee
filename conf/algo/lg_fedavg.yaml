# The first layers stay with their client, and the last are averaged (Liang et al., 2020).
# name: LG-FedAvg
# code: fl_experiments.algorithms.personal.lg_fedavg.LgFedAvg
defaults: [lg_fedavg_schema]
shared_layers: 1  # [at least 1] how many of the last trainable layers are averaged
