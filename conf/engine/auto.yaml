# Stacked where that works and pays, else loop. The log says which, and why.
# code: fl_experiments.engines.choice.auto
defaults: [auto_schema]
block: null  # [int; at least 1] the most clients in one request; null: by the model's size and the device
kernels: null  # [bool] Numba's kernels on a CPU, with the extra `kernels`; null: if the run is long enough to gain
compile: false  # hand each step to torch.compile, which takes a minute or so at the start
