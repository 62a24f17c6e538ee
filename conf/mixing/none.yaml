# The aggregator gets the uploads as they are.
defaults: [none_schema]
