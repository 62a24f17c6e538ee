# Two 5 × 5 convolutions of 6 and 16 channels with pooling, then linear layers.
# name: LeNet
defaults: [lenet_schema]
hidden: [120, 84]  # the widths of the hidden linear layers
norm: none  # none, batch or group, after each convolution
dropout: 0.0  # after each hidden layer
