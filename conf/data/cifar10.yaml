# CIFAR-10: 60,000 colour pictures of 32 × 32 pixels in 10 classes, with its own test set.
# name: CIFAR-10
# code: fl_experiments.data.sources.cifar.cifar10
defaults: [cifar10_schema, _splitting]
path: null  # [path] the archive (binary or Python form), or its folder; null: download once into the cache
