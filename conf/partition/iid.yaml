# Equal random shares.
# name: IID
defaults: [iid_schema]
clients: 20  # how many
seed: null  # of the whole split; null: the run's
