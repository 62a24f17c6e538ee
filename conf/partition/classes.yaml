# Each client has a few classes, and shares each equally with its other owners, as in NIID-Bench.
# code: fl_experiments.data.partitions.Classes
defaults: [classes_schema]
clients: 20  # [at least 1] how many
classes_per_client: 2  # [at least 1] the first goes by turn, and the others are drawn
seed: null  # [int; at least 0] of the whole split; null: the run's
