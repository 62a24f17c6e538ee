# Mean squared error. On labels it compares probabilities with the one-hot target.
# code: fl_experiments.tasks.losses.Mse
defaults: [mse_schema]
reduction: mean  # [mean | sum | batchmean] mean or sum
