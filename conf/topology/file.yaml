# Your own graph.
# code: fl_experiments.algorithms.topology.file
defaults: [file_schema]
path: null  # [path] a table with the columns source and target, and the names of two clients in each row
