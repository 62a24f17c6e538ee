# Linear layers with ReLU.
# name: MLP
defaults: [mlp_schema]
hidden: [64]  # the widths of the hidden layers
norm: none  # none, batch or group
dropout: 0.0  # after each hidden layer
dropout_last_only: false  # drop out after the last hidden layer alone
