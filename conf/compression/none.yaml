# Uploads are sent whole.
defaults: [none_schema]
