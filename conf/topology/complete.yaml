# Everyone is everyone's neighbour.
# name: Complete
# code: fl_experiments.algorithms.topology.complete
defaults: [complete_schema]
