# Two 5 × 5 convolutions of 32 and 64 channels with pooling, then linear layers.
# name: CNN
defaults: [cnn_schema]
hidden: [512]  # the widths of the hidden linear layers
norm: none  # none, batch or group, after each convolution
dropout: 0.0  # after each hidden layer
padded: true  # whether the convolutions keep the size of the image; PFLlib has false
