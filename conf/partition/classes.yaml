# Each client has a few classes, and shares each equally with its other owners, as in NIID-Bench.
defaults: [classes_schema]
clients: 20  # how many
classes_per_client: 2  # the first goes by turn, and the others are drawn
seed: null  # of the whole split; null: the run's
