# Rows are sorted by class and cut into shards.
# code: fl_experiments.data.partitions.Shards
defaults: [shards_schema]
clients: 20  # [at least 1] how many
shards_per_client: 2  # [at least 1] roughly the classes that a client sees
seed: null  # [int; at least 0] of the whole split; null: the run's
