# CUDA if there is a GPU, else the CPU.
# code: fl_experiments.engines.machine.auto
defaults: [auto_schema, _machine]
index: null  # [int; at least 0] which GPU; null: this rank's under torchrun, a free one in a sweep, else the first
