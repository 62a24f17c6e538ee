# A U-Net for segmentation, with padded convolutions.
# name: U-Net
# code: fl_experiments.models.unet.UNet
defaults: [unet_schema]
widths: [16, 32, 64]  # [at least 1] the channels at each level; each level after the first halves the sides
norm: group  # [none | batch | group] after each convolution
