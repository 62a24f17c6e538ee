# Uploads are sent whole.
# name: Uncompressed
# code: fl_experiments.parts.compression.Uncompressed
defaults: [none_schema]
