# Negative log-likelihood, on the log-softmax of the logits.
defaults: [nll_schema]
reduction: mean  # mean or sum
weight: null  # one for each class or label
ignore_index: -100  # a class that does not count
