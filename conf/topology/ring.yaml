# Each client has two neighbours.
# name: Ring
# code: fl_experiments.algorithms.topology.ring
defaults: [ring_schema]
