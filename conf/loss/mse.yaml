# Mean squared error. On labels it compares probabilities with the one-hot target.
defaults: [mse_schema]
reduction: mean  # mean or sum
