# The clients that the data names.
defaults: [natural_schema]
seed: null  # of the whole split; null: the run's
