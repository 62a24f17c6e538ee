# Each client has those that are 1, 2, 4, 8, ... places away on a ring.
# name: Exponential
# code: fl_experiments.algorithms.topology.exponential
defaults: [exponential_schema]
