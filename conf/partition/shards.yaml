# Rows are sorted by class and cut into shards.
defaults: [shards_schema]
clients: 20  # how many
shards_per_client: 2  # roughly the classes that a client sees
seed: null  # of the whole split; null: the run's
