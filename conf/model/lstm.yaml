# LSTM layers on sequences of vectors, frames or tokens.
# name: LSTM
# code: fl_experiments.models.recurrent.Lstm
defaults: [lstm_schema]
hidden: [64]  # [at least 1] the widths of the LSTM layers
channels: null  # [list of int; at least 1] of the convolutions in front, for frames; null: [16, 32]
embedding: null  # [int; at least 1] the width of the embedding in front, for text; null: 64
norm: none  # [none | batch | group] after each convolution
dropout: 0.0  # [at least 0 and below 1; tuned] after each hidden layer
