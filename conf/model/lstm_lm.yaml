# A language model: an embedding, LSTM layers, a projection and a tied decoder.
defaults: [lstm_lm_schema]
hidden: [128]  # the widths of the LSTM layers
embedding: 32  # the width of the embedding and the projection
dropout: 0.0  # after each hidden layer
