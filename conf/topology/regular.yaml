# A random connected graph, drawn from the seed.
# name: Regular
# code: fl_experiments.algorithms.topology.regular
defaults: [regular_schema]
degree: 4  # [at least 2] each client's neighbours
