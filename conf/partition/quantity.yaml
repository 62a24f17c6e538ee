# Random rows, in client sizes that follow Dirichlet(alpha).
# symbols: {alpha: α}
defaults: [quantity_schema]
clients: 20  # how many
alpha: 0.5  # the smaller, the more uneven
min_rows: 2  # a smaller client is topped up from the largest
seed: null  # of the whole split; null: the run's
