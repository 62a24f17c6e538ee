# Equal random shares.
# name: IID
# code: fl_experiments.data.partitions.Iid
defaults: [iid_schema]
clients: 20  # [at least 1] how many
seed: null  # [int; at least 0] of the whole split; null: the run's
