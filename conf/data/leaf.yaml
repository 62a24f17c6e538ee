# The JSON and HDF5 files of LEAF, FLUTE and TensorFlow Federated, in which each user is a client.
# code: fl_experiments.data.sources.leaf.leaf
defaults: [leaf_schema, _splitting, _labels, _tokens]
path: null  # [path] a JSON or HDF5 file, or a folder or pattern of them; required
test_path: null  # [path] test rows in the same form; null: those that names mark
val_path: null  # [path] validation rows in the same form; null: those that are marked, else val_fraction; "": always val_fraction
server_path: null  # [path] the server's own rows in the same form, in place of server_fraction; privacy does not cover them
marks: null  # [bool] whether words such as test in names and columns mark the split; null: yes, but refuse in doubt
input: null  # [str] each user's entry of inputs, or the number of the text among a row's fields; null: x, pixels or the like
label: null  # [str] each user's entry of labels; null: y, label or the like
task: null  # [class | multilabel | regression] null: infer it from the labels
classes: null  # [int; at least 2 and at most the limit on classes] how many, if labels count from 0; null: the largest training label plus one
shape: null  # [list of int; at least 1] give each row this shape, such as [1, 28, 28]; null: as stored
image_dir: null  # [path] the folder of the images, if rows are their file names; null: beside the file, or LEAF's raw/img_align_celeba
size: null  # [any; from 1 to 16384] scale and crop image files to this side, or to [height, width]; null: the first image's size
channels: null  # [int; 1 or 3] of image files: 1 (grey) or 3 (colour); null: 1 if a sample of them is all grey
mirror: false  # whether an image keeps its label when flipped left to right
