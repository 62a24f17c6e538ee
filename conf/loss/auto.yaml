# Cross entropy for classes and tokens, BCE with logits for multi-label data, MSE for regression, Dice plus cross entropy for masks.
# code: fl_experiments.tasks.losses.Auto
defaults: [auto_schema]
reduction: mean  # [mean | sum | batchmean] mean or sum
weight: null  # [list of float; at least 0] one for each class or label
pos_weight: null  # [list of float; at least 0] one for each label, on its positives
ignore_index: null  # [int] a class that does not count
label_smoothing: null  # [float; from 0 to 1] for cross entropy
