# Personal: a client learns how far to take each global weight of its last layers (Zhang et al., 2023).
# name: FedALA
# symbols: {lr: blend rate, layers: p}
# code: fl_experiments.algorithms.personal.fedala.FedAla
defaults: [fedala_schema]
layers: 1  # [at least 1] how many of the last trainable layers are blended; 1 is the head
lr: 1.0  # [at least 0] the blend's learning rate; 0 is FedAvg
share: 0.8  # [above 0 and at most 1] the share of a client's batches in each pass that trains the blend
tolerance: 0.01  # [at least 0] when a client first trains its blend, passes go on until the standard deviation of the last ten losses is below this
max_epochs: 100  # [from 1 to 10000] the most passes when a client first trains its blend
