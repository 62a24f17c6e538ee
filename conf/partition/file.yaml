# The split in a file: one that preview or a run wrote, or another paper's lists of row indices.
# code: fl_experiments.data.split_files.FromFile
defaults: [file_schema]
path: null  # [path] the file, or the folder of a run or a preview; required
seed: null  # [int; at least 0] of the roles that the file leaves to be drawn; null: the run's
