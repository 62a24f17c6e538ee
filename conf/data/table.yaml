# Your own table, with one example in each row: CSV, TSV, Parquet, JSON Lines, a spreadsheet, ARFF or LIBSVM.
# code: fl_experiments.data.sources.table.table
defaults: [table_schema, _splitting, _labels, _columns, _layout]
path: null  # [path] a file, a folder or a pattern; required
test_path: null  # [path] test rows with the same columns; null: those that names or a column mark
val_path: null  # [path] validation rows in the same form; null: those that are marked, else val_fraction; "": always val_fraction
server_path: null  # [path] the server's own rows in the same form, in place of server_fraction; privacy does not cover them
marks: null  # [bool] whether words such as test in names and columns mark the split; null: yes, but refuse in doubt
label: null  # [any] the column to predict, or a list of columns; required except for LIBSVM
client: null  # [str] the column that names each row's client; null: each of several files is one, else the partition deals out the rows
group: null  # [str] the column that names each row's group, such as its patient; a group stays on one side of the split
task: null  # [class | multilabel | regression] null: infer it from the labels
