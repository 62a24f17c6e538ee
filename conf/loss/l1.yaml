# Mean absolute error. On labels it compares probabilities with the one-hot target.
# code: fl_experiments.tasks.losses.L1
defaults: [l1_schema]
reduction: mean  # [mean | sum | batchmean] mean or sum
