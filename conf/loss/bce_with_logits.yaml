# Binary cross entropy on logits.
defaults: [bce_with_logits_schema]
reduction: mean  # mean or sum
weight: null  # one for each class or label
pos_weight: null  # one for each label, on its positives
