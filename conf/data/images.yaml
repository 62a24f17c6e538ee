# Your own images, in folders CLASS/IMAGE or CLIENT/CLASS/IMAGE. They are decoded batch by batch.
defaults: [images_schema, _splitting]
path: null  # the folder; required
test_path: null  # a folder of test images, with or without folders of clients
size: null  # scale and crop to this side, or to [height, width]; null: the first image's size
channels: null  # 1 (grey) or 3 (colour); null: 1 if a sample of the images is all grey
mirror: false  # whether an image keeps its label when flipped left to right
