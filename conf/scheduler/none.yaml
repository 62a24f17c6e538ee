# A constant rate.
defaults: [none_schema]
