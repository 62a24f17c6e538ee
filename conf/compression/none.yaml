# Uploads are sent whole.
# name: Uncompressed
defaults: [none_schema]
