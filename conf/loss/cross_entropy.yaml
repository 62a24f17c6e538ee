# Cross entropy on logits.
# code: fl_experiments.tasks.losses.CrossEntropy
defaults: [cross_entropy_schema]
reduction: mean  # [mean | sum | batchmean] mean or sum
weight: null  # [list of float; at least 0] one for each class or label
ignore_index: -100  # a class that does not count
label_smoothing: 0.0  # [from 0 to 1] the share of the target that is spread over all classes
