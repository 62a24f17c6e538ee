# LSTM layers on sequences of vectors, frames or tokens.
# name: LSTM
defaults: [lstm_schema]
hidden: [64]  # the widths of the LSTM layers
channels: null  # of the convolutions in front, for frames; null: [16, 32]
embedding: null  # the width of the embedding in front, for text; null: 64
norm: none  # none, batch or group, after each convolution
dropout: 0.0  # after each hidden layer
