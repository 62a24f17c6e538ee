# The small tanh network of the DP-SGD papers: strided 8 × 8 and 4 × 4 convolutions of 16 and 32 channels, then linear layers.
# code: fl_experiments.models.feedforward.tanh_cnn
defaults: [tanh_cnn_schema]
hidden: [32]  # [at least 1] the widths of the hidden linear layers
