# CUDA if there is a GPU, else Apple's MPS, else the CPU.
defaults: [auto_schema, _machine]
index: null  # which GPU; null: this rank's under torchrun, a free one in a sweep, else the first
