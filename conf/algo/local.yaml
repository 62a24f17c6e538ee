# Every client trains alone.
# name: Local
# code: fl_experiments.algorithms.local.Local
defaults: [local_schema]
