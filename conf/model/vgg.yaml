# VGG: five stages of 3 × 3 convolutions with pooling, then linear layers.
# name: VGG
# code: fl_experiments.models.feedforward.vgg
defaults: [vgg_schema]
depth: 11  # [11 or 13 or 16 or 19]
norm: batch  # [none | batch | group] after each convolution
hidden: []  # [list of int; at least 1] the widths of the hidden linear layers; none is usual for CIFAR, and the paper has [4096,4096]
dropout: 0.0  # [at least 0 and below 1; tuned] after each hidden layer
