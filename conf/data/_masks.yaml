ignore: null  # [int] segmentation: the value of the pixels that neither train nor score, such as 255
mask_values: null  # [list of int] segmentation: the value of each class, the background first; null: they count from 0, or are 0 and 255
mask_threshold: null  # [int; at least 1] segmentation: values from this one on are the object, and the others the background, as for masks in JPEG
