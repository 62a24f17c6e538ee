# The JSON and HDF5 files of LEAF and FLUTE, in which each user is a client. Features are not scaled.
defaults: [leaf_schema, _splitting, _tokens]
path: null  # a JSON or HDF5 file, or a folder of them; required
test_path: null  # the same users' test rows, in the same form
task: null  # class, multilabel or regression; null: infer it from the labels
classes: null  # how many, if labels count from 0; null: the largest training label plus one
shape: null  # give each row this shape, such as [1, 28, 28]; null: as stored
