# Each client joins by itself, clients_per_round of them on average. Central privacy always samples so.
defaults: [poisson_schema]
