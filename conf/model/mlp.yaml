# Linear layers with ReLU.
# name: MLP
# code: fl_experiments.models.feedforward.mlp
defaults: [mlp_schema]
hidden: [64]  # [at least 1] the widths of the hidden layers
norm: none  # [none | batch | group]
dropout: 0.0  # [at least 0 and below 1; tuned] after each hidden layer
dropout_last_only: false  # drop out after the last hidden layer alone
