# Cross entropy for classes and tokens, BCE with logits for multi-label data, MSE for regression.
defaults: [auto_schema]
reduction: mean  # mean or sum
weight: null  # one for each class or label
pos_weight: null  # one for each label, on its positives
ignore_index: null  # a class that does not count
label_smoothing: null  # for cross entropy
