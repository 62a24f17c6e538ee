# Your own images with a mask for each, to segment: in folders images/ and masks/, or listed in a table.
# code: fl_experiments.data.sources.masks.masks
defaults:
  - masks_schema
  - _splitting
  - _masks
  - _layout
  - override /model@_global_.model: unet
path: null  # [path] the folder, which may hold folders of clients and of train, val and test; or the table; required
test_path: null  # [path] test images and masks in the same form
val_path: null  # [path] validation rows in the same form; null: those that are marked, else val_fraction; "": always val_fraction
server_path: null  # [path] the server's own rows in the same form, in place of server_fraction; privacy does not cover them
marks: null  # [bool] whether words such as test in names and columns mark the split; null: yes, but refuse in doubt
image: null  # [str] a table's column of image files; null: image
mask: null  # [str] a table's column of mask files; null: mask
client: null  # [str] a table's column of clients; null: the partition deals out the rows
group: null  # [str] a table's column that names each image's group, such as its patient; a group stays on one side of the split
lookalikes: refuse  # [refuse | merge | keep] clients that differ only in letter case, spacing or a full stop
size: null  # [any; from 1 to 16384] scale and crop images and masks to this side, or to [height, width]; null: the first image's size
channels: null  # [int; 1 or 3] 1 (grey) or 3 (colour); null: 1 if a sample of the images is all grey
