# Your own texts: the lines of a file, or a column of a table.
# code: fl_experiments.data.sources.text.text
defaults:
  - text_schema
  - _splitting
  - _labels
  - _tokens
  - _conversations
  - _layout
  - override /model@_global_.model: lstm_lm  # needs model before data in the defaults of config.yaml
path: null  # [path] the file, or a folder or pattern of tables; required
test_path: null  # [path] a file of test texts in the same form
val_path: null  # [path] validation rows in the same form; null: those that are marked, else val_fraction; "": always val_fraction
server_path: null  # [path] the server's own rows in the same form, in place of server_fraction; privacy does not cover them
marks: null  # [bool] whether words such as test in names and columns mark the split; null: yes, but refuse in doubt
text: null  # [any] the column of texts, or a list to join; null: the lines of a plain file, or a table's column "text"
label: null  # [any] the column to predict, or a list of columns; null: model the language
conll: null  # [bool] whether the files have a word on each line, with its label; null: by their extension, or a first line -DOCSTART-
client: null  # [str] the column that names each text's client; null: the partition deals out the texts
group: null  # [str] the column that names each text's group, such as its patient; a group stays on one side of the split
task: null  # [class | multilabel | regression] null: infer it from the labels
