# Your own arrays, named x, y and optionally client: NumPy, MATLAB, HDF5 or text files of numbers.
defaults: [arrays_schema, _splitting, _labels]
path: null  # a file, a folder or a pattern; npy files are read batch by batch; required
test_path: null  # test arrays in the same form; null: those that names mark, such as x_test
val_path: null  # validation rows in the same form; null: those that are marked, else val_fraction; "": always val_fraction
marks: null  # whether words such as test in names and columns mark the split; null: yes, but refuse in doubt
input: null  # the name of the array of inputs; null: x, images, features or the like
label: null  # the name of the array of labels; null: y, labels, targets or the like
client: null  # the name of the array of clients; null: client, else each of several files is one
group: null  # the name of the array of groups, such as patients; a group stays on one side of the split
task: null  # class, multilabel or regression; null: infer it from y
classes: null  # how many, if y counts from 0; null: the largest training label plus one
axes: null  # the order of x's axes that gives rows, then features or channels, height, width
mirror: false  # whether an image keeps its label when flipped left to right
