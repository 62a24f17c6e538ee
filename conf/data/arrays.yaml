# Your own NumPy arrays, named x, y and optionally client.
defaults: [arrays_schema, _splitting]
path: null  # an npz file, or a folder of npy files, which is read batch by batch; required
test_path: null  # test arrays in the same form; null: any x_test and y_test beside x_train and y_train
task: null  # class, multilabel or regression; null: infer it from y
classes: null  # how many, if y counts from 0; null: the largest training label plus one
axes: null  # the order of x's axes that gives rows, then features or channels, height, width
mirror: false  # whether an image keeps its label when flipped left to right
