# Your own sequences: a table with one step in each row, or arrays of clips.
# code: fl_experiments.data.sources.sequences.sequences
defaults:
  - sequences_schema
  - _splitting
  - _labels
  - _columns
  - _layout
  - override /model@_global_.model: lstm  # needs model before data in the defaults of config.yaml
path: null  # [path] tables or a .ts file; or arrays x (rows × time × ...), y, and any length and client
test_path: null  # [path] test sequences in the same form
val_path: null  # [path] validation rows in the same form; null: those that are marked, else val_fraction; "": always val_fraction
server_path: null  # [path] the server's own rows in the same form, in place of server_fraction; privacy does not cover them
marks: null  # [bool] whether words such as test in names and columns mark the split; null: yes, but refuse in doubt
sequence: null  # [str] the column that names each step's sequence; required for a table
label: null  # [any] the column to predict, or a list of columns; required for a table
client: null  # [str] the column that names each sequence's client; null: the partition deals out the sequences
group: null  # [str] the column or array that names each sequence's group, such as its patient; a group stays on one side of the split
task: null  # [class | multilabel | regression] null: infer it from the labels
per_step: null  # [bool] whether each step has its own label; false takes a table's last; null: infer it
axes: null  # [list of int; at least 0] arrays: the order of x's axes that gives rows, time, then features or channels, height, width
mirror: false  # arrays: whether a clip keeps its label when flipped left to right
