# Each class is spread over the clients in shares that follow Dirichlet(alpha).
# name: Dirichlet
# symbols: {alpha: α}
defaults: [dirichlet_schema]
clients: 20  # how many
alpha: 0.5  # the smaller, the more uneven
min_rows: 2  # a smaller client is topped up from the largest
balance: false  # a client that has its equal share gets no further class, as in NIID-Bench
seed: null  # of the whole split; null: the run's
