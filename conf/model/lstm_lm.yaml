# A language model: an embedding, LSTM layers, a projection and a tied decoder.
# code: fl_experiments.models.recurrent.LstmLanguageModel
defaults: [lstm_lm_schema]
hidden: [128]  # [at least 1] the widths of the LSTM layers
embedding: 32  # [at least 1] the width of the embedding and the projection
dropout: 0.0  # [at least 0 and below 1; tuned] after each hidden layer
