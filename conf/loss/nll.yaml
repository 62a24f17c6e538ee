# Negative log-likelihood, on the log-softmax of the logits.
# code: fl_experiments.tasks.losses.Nll
defaults: [nll_schema]
reduction: mean  # [mean | sum | batchmean] mean or sum
weight: null  # [list of float; at least 0] one for each class or label
ignore_index: -100  # a class that does not count
