# Binary cross entropy, on the sigmoid of the logits.
# code: fl_experiments.tasks.losses.Bce
defaults: [bce_schema]
reduction: mean  # [mean | sum | batchmean] mean or sum
weight: null  # [list of float; at least 0] one for each class or label
