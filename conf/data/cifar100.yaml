# CIFAR-100: 60,000 colour pictures of 32 × 32 pixels in 100 classes, with its own test set.
# name: CIFAR-100
# code: fl_experiments.data.sources.cifar.cifar100
defaults: [cifar100_schema, _splitting]
path: null  # [path] the archive (binary or Python form), or its folder; null: download once into the cache
