# Two 5 × 5 convolutions of 6 and 16 channels with pooling, then linear layers.
# name: LeNet
# code: fl_experiments.models.feedforward.lenet
defaults: [lenet_schema]
hidden: [120, 84]  # [at least 1] the widths of the hidden linear layers
norm: none  # [none | batch | group] after each convolution
dropout: 0.0  # [at least 0 and below 1; tuned] after each hidden layer
