# KL divergence from the one-hot target.
# code: fl_experiments.tasks.losses.Kl
defaults: [kl_schema]
reduction: batchmean  # [mean | sum | batchmean] batchmean or sum; mean is the batch mean too
