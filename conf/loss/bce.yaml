# Binary cross entropy, on the sigmoid of the logits.
defaults: [bce_schema]
reduction: mean  # mean or sum
weight: null  # one for each class or label
