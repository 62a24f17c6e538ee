# Random rows, in client sizes that follow Dirichlet(alpha).
# symbols: {alpha: α}
# code: fl_experiments.data.partitions.Quantity
defaults: [quantity_schema]
clients: 20  # [at least 1] how many
alpha: 0.5  # [above 0] the smaller, the more uneven
min_rows: 2  # [at least 0] a smaller client is topped up from the largest
seed: null  # [int; at least 0] of the whole split; null: the run's
