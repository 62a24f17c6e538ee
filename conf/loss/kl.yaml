# KL divergence from the one-hot target.
defaults: [kl_schema]
reduction: batchmean  # batchmean or sum; mean is the batch mean too
