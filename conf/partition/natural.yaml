# The clients that the data names.
# code: fl_experiments.data.partitions.Natural
defaults: [natural_schema]
seed: null  # [int; at least 0] of the whole split; null: the run's
