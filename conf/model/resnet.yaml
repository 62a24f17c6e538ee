# A residual network of He et al. The depths 18, 34, 50, 101 and 152 are those of ImageNet, and the others those of CIFAR.
# name: ResNet
# code: fl_experiments.models.resnet.resnet
defaults: [resnet_schema]
depth: 20  # [8 or 14 or 18 or 20 or 26 or 32 or 34 or 38 or 44 or 50 or 56 or 101 or 110 or 152]
norm: batch  # [none | batch | group]
stem: auto  # [auto | cifar | imagenet] cifar is 3 × 3; imagenet is 7 × 7 and pools; auto: imagenet for its depths on images over 64 pixels
shortcut: auto  # [auto | padding | projection] where a block adds channels; auto: as in the paper, padding for CIFAR's depths
