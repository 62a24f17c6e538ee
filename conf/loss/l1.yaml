# Mean absolute error. On labels it compares probabilities with the one-hot target.
defaults: [l1_schema]
reduction: mean  # mean or sum
