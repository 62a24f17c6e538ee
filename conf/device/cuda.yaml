# An NVIDIA GPU.
# code: fl_experiments.engines.machine.cuda
defaults: [cuda_schema, _machine]
index: null  # [int; at least 0] which GPU; null: this rank's under torchrun, a free one in a sweep, else the first
