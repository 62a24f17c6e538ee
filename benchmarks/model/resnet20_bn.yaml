_target_: networks.resnet
widths: [16, 32, 64]
blocks: 3
groups: 0
