_target_: networks.resnet
widths: [64, 128, 256, 512]
blocks: 2
groups: 2
