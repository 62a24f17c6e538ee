# Your own table, with one example in each row: CSV, TSV, Parquet, JSON Lines or a spreadsheet.
defaults: [table_schema, _splitting, _columns, _layout]
path: null  # the file; required
test_path: null  # a file of test rows with the same columns
label: null  # the column to predict, or a list of columns; required
client: null  # the column that names each row's client; null: the partition deals out the rows
task: null  # class, multilabel or regression; null: infer it from the labels
