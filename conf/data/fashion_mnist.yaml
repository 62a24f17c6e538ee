# Fashion-MNIST: 70,000 pictures of clothes of 28 × 28 pixels in 10 classes, with its own test set.
# name: Fashion-MNIST
# code: fl_experiments.data.sources.mnist.fashion_mnist
defaults: [fashion_mnist_schema, _splitting]
path: null  # [path] folder of the four idx files, gzipped or not; null: download once into the cache
