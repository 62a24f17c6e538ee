# MNIST: 70,000 handwritten digits of 28 × 28 pixels, with its own test set.
# name: MNIST
# code: fl_experiments.data.sources.mnist.mnist
defaults: [mnist_schema, _splitting]
path: null  # [path] folder of the four idx files, gzipped or not; null: download once into the cache
