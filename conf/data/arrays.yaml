# Your own arrays, named x, y and optionally client: NumPy, MATLAB, HDF5 or text files of numbers.
# code: fl_experiments.data.sources.arrays.arrays
defaults: [arrays_schema, _splitting, _labels, _masks]
path: null  # [path] a file, a folder or a pattern; npy files are read batch by batch; required
test_path: null  # [path] test arrays in the same form; null: those that names mark, such as x_test
val_path: null  # [path] validation rows in the same form; null: those that are marked, else val_fraction; "": always val_fraction
server_path: null  # [path] the server's own rows in the same form, in place of server_fraction; privacy does not cover them
marks: null  # [bool] whether words such as test in names and columns mark the split; null: yes, but refuse in doubt
input: null  # [str] the name of the array of inputs; null: x, images, features or the like
label: null  # [str] the name of the array of labels; null: y, labels, targets or the like
client: null  # [str] the name of the array of clients; null: client, else each of several files is one
group: null  # [str] the name of the array of groups, such as patients; a group stays on one side of the split
task: null  # [class | multilabel | regression | segmentation] null: infer it from y, but segmentation for model=unet
classes: null  # [int; at least 2 and at most the limit on classes] how many, if y counts from 0; null: the largest training label plus one
axes: null  # [list of int; at least 0] the order of x's axes that gives rows, then features or channels, height, width
mirror: false  # whether an image keeps its label when flipped left to right
