# Cross entropy on logits.
defaults: [cross_entropy_schema]
reduction: mean  # mean or sum
weight: null  # one for each class or label
ignore_index: -100  # a class that does not count
label_smoothing: 0.0  # the share of the target that is spread over all classes
