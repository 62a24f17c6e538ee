# SVHN: 99,289 colour pictures of house numbers' digits of 32 × 32 pixels, with its own test set and without the extra set.
# name: SVHN
# code: fl_experiments.data.sources.svhn.svhn
defaults: [svhn_schema, _splitting]
path: null  # [path] folder of train_32x32.mat and test_32x32.mat; null: download once into the cache
