# EMNIST: handwritten digits and letters of 28 × 28 pixels, with its own test set.
# name: EMNIST
# code: fl_experiments.data.sources.emnist.emnist
defaults: [emnist_schema, _splitting]
path: null  # [path] NIST's gzip.zip, or the folder of its idx files, gzipped or not; null: download once into the cache
subset: balanced  # [balanced | bymerge | byclass | letters | digits | mnist] with 47, 47, 62, 26, 10 and 10 classes
