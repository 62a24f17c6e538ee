# Each client joins by itself, clients_per_round of them on average. Central privacy always samples so.
# name: Poisson
# code: fl_experiments.rounds.cohort.poisson
defaults: [poisson_schema]
