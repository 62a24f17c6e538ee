# Clients talk to the server only.
# code: fl_experiments.algorithms.topology.none
defaults: [none_schema]
