# A grid that wraps around, as nearly square as the number of clients allows.
# name: Torus
# code: fl_experiments.algorithms.topology.torus
defaults: [torus_schema]
