# Two 5 × 5 convolutions of 32 and 64 channels with pooling, then linear layers.
# name: CNN
# code: fl_experiments.models.feedforward.cnn
defaults: [cnn_schema]
hidden: [512]  # [at least 1] the widths of the hidden linear layers
norm: none  # [none | batch | group] after each convolution
dropout: 0.0  # [at least 0 and below 1; tuned] after each hidden layer
padded: true  # whether the convolutions keep the size of the image; PFLlib has false
