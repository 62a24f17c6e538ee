# Every client trains alone.
defaults: [local_schema]
