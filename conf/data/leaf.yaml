# The JSON and HDF5 files of LEAF, FLUTE and TensorFlow Federated, in which each user is a client.
defaults: [leaf_schema, _splitting, _labels, _tokens]
path: null  # a JSON or HDF5 file, or a folder or pattern of them; required
test_path: null  # test rows in the same form; null: those that names mark
val_path: null  # validation rows in the same form; null: those that are marked, else val_fraction; "": always val_fraction
marks: null  # whether words such as test in names and columns mark the split; null: yes, but refuse in doubt
input: null  # each user's entry of inputs, or the number of the text among a row's fields; null: x, pixels or the like
label: null  # each user's entry of labels; null: y, label or the like
task: null  # class, multilabel or regression; null: infer it from the labels
classes: null  # how many, if labels count from 0; null: the largest training label plus one
shape: null  # give each row this shape, such as [1, 28, 28]; null: as stored
image_dir: null  # the folder of the images, if rows are their file names; null: beside the file, or LEAF's raw/img_align_celeba
size: null  # scale and crop image files to this side, or to [height, width]; null: the first image's size
channels: null  # of image files: 1 (grey) or 3 (colour); null: 1 if a sample of them is all grey
mirror: false  # whether an image keeps its label when flipped left to right
