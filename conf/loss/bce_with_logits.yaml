# Binary cross entropy on logits.
# code: fl_experiments.tasks.losses.BceWithLogits
defaults: [bce_with_logits_schema]
reduction: mean  # [mean | sum | batchmean] mean or sum
weight: null  # [list of float; at least 0] one for each class or label
pos_weight: null  # [list of float; at least 0] one for each label, on its positives
