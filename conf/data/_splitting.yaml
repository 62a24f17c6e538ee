val_fraction: 0.1  # [at least 0 and below 1] share of each client's training rows held out for validation; 0 turns it off
test_fraction: null  # [float; at least 0 and below 1] share of the rows held out for testing; null: 0.2, unless the source has a test set
labelled_fraction: null  # [float; above 0 and at most 1] share of each client's training rows that keep their label; null: all (semi-supervised methods: 0.2)
server_fraction: null  # [float; from 0 to 0.9] share of the training rows that the server holds, and no client; null: replay.fraction, else what the algorithm needs, mostly 0
holdout_clients: 0  # [any] clients that are scored but never trained: a share, a count, or a list of names
allow_repeats: false  # split row by row, even if copies or the rows of one patient then train and test
public: null  # [bool] whether there is nothing to protect, so that a private run repeats from its seed; null: only built-in sets
