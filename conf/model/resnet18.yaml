# ResNet-18, with the CIFAR stem for images of up to 64 pixels.
# name: ResNet-18
# code: fl_experiments.models.resnet.resnet18
defaults: [resnet18_schema]
norm: batch  # [none | batch | group]
