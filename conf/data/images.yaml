# Your own images, in folders CLASS/IMAGE or CLIENT/CLASS/IMAGE, or listed in a table. They are decoded once, into a cache.
# code: fl_experiments.data.sources.images.images
defaults: [images_schema, _splitting, _labels, _layout]
path: null  # [path] the folder, which may hold folders train, val and test; or the table; required
test_path: null  # [path] test images in the same form, with or without clients
val_path: null  # [path] validation rows in the same form; null: those that are marked, else val_fraction; "": always val_fraction
server_path: null  # [path] the server's own rows in the same form, in place of server_fraction; privacy does not cover them
marks: null  # [bool] whether words such as test in names and columns mark the split; null: yes, but refuse in doubt
image: null  # [str] a table's column of files; null: the first that holds names of images
image_dir: null  # [path] the folder in which a table's files lie; null: the table's own
label: null  # [any] a table's column to predict, or a list of columns; null: the first with label, class or the like in its name
client: null  # [str] a table's column of clients; null: the first with client or user in its name, if any
group: null  # [str] a table's column that names each image's group, such as its patient; a group stays on one side of the split
task: null  # [class | multilabel | regression] of a table; null: infer it from the labels
size: null  # [any; from 1 to 16384] scale and crop to this side, or to [height, width]; null: the first image's size
channels: null  # [int; 1 or 3] 1 (grey) or 3 (colour); null: 1 if a sample of the images is all grey
mirror: false  # whether an image keeps its label when flipped left to right
