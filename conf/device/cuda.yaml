# An NVIDIA GPU.
defaults: [cuda_schema, _machine]
index: null  # which GPU; null: this rank's under torchrun, a free one in a sweep, else the first
