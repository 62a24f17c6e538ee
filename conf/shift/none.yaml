# The clients' rows stay as the data has them.
defaults: [none_schema]
