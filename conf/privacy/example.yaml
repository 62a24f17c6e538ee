# DP-SGD at each client: Poisson batches, a clip for each row's gradient, and Gaussian noise in every step.
defaults: [example_schema, _gaussian]
