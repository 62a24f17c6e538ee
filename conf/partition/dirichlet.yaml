# Each class is spread over the clients in shares that follow Dirichlet(alpha).
# name: Dirichlet
# symbols: {alpha: α}
# code: fl_experiments.data.partitions.Dirichlet
defaults: [dirichlet_schema]
clients: 20  # [at least 1] how many
alpha: 0.5  # [above 0] the smaller, the more uneven
min_rows: 2  # [at least 0] a smaller client is topped up from the largest
balance: false  # a client that has its equal share gets no further class, as in NIID-Bench
equal_sizes: false  # all clients get as many rows, each in its own Dirichlet(alpha) shares of the classes, as in FedDyn
seed: null  # [int; at least 0] of the whole split; null: the run's
