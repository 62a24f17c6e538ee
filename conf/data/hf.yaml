# A Hugging Face data set of columns, images or texts, from the hub or from a saved folder.
defaults: [hf_schema, _splitting, _labels, _columns, _tokens, _conversations]
path: null  # a hub name such as flwrlabs/femnist, or a folder from the hub or from save_to_disk; required
subset: null  # the hub data set's configuration, if it has several
split: train  # the split to train on
test_split: null  # the split to test on; null: "test" if there is one; "": none
val_split: null  # the split to validate on; null: "validation" if there is one; "": val_fraction of the training rows
marks: null  # whether words such as test in names and columns mark the split; null: yes, but refuse in doubt
label: null  # the column to predict, or a list of columns; null: the one column of class labels, or none for texts
client: null  # the column that names each row's client; null: the partition deals out the rows
group: null  # the column that names each row's group, such as its patient; a group stays on one side of the split
task: null  # class, multilabel or regression; null: infer it from the labels
text: null  # the column of texts; null: "text", or the only input if that holds sentences
image: null  # the column of images; null: the first, if there is one
size: null  # scale and crop images to this side, or to [height, width]; null: the first image's size
channels: null  # of images: 1 (grey) or 3 (colour); null: 1 if a sample of them is all grey
mirror: false  # whether an image keeps its label when flipped left to right
