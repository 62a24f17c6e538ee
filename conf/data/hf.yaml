# A Hugging Face data set of columns, images or texts, from the hub or from a saved folder.
# code: fl_experiments.data.sources.hf.hf
defaults: [hf_schema, _splitting, _labels, _columns, _tokens, _conversations]
path: null  # [path] a hub name such as flwrlabs/femnist, or a folder from the hub or from save_to_disk; required
subset: null  # [str] the hub data set's configuration, if it has several
split: train  # the split to train on
test_split: null  # [str] the split to test on; null: "test" if there is one; "": none
val_split: null  # [str] the split to validate on; null: "validation" if there is one; "": val_fraction of the training rows
marks: null  # [bool] whether words such as test in names and columns mark the split; null: yes, but refuse in doubt
label: null  # [any] the column to predict, or a list of columns; null: the one column of class labels, or none for texts
client: null  # [str] the column that names each row's client; null: the partition deals out the rows
group: null  # [str] the column that names each row's group, such as its patient; a group stays on one side of the split
task: null  # [class | multilabel | regression] null: infer it from the labels
text: null  # [str] the column of texts; null: "text", or the only input if that holds sentences
image: null  # [str] the column of images; null: the first, if there is one
size: null  # [any; from 1 to 16384] scale and crop images to this side, or to [height, width]; null: the first image's size
channels: null  # [int; 1 or 3] of images: 1 (grey) or 3 (colour); null: 1 if a sample of them is all grey
mirror: false  # whether an image keeps its label when flipped left to right
