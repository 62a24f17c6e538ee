# The aggregator gets the uploads as they are.
# name: No mixing
defaults: [none_schema]
