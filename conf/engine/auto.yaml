# Stacked where that works and pays, else loop. The log says which, and why.
defaults: [auto_schema]
block: null  # the most clients in one request; null: by the model's size and the device
kernels: null  # compiled convolutions and softmax regression on a CPU, with the extra `kernels`; null: if the run is long enough to gain
