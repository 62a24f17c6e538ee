# For scheduler.regimes.
start: ???  # [int; at least 1] the regime's first tick
lr: ???  # [float; above 0] its rate
weight_decay: null  # [float; at least 0] its weight decay
