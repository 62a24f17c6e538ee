# The split in a file: one that preview or a run wrote, or another paper's lists of row indices.
defaults: [file_schema]
path: null  # the file, or the folder of a run or a preview; required
seed: null  # of the roles that the file leaves to be drawn; null: the run's
