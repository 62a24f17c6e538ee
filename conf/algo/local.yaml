# Every client trains alone.
# name: Local
defaults: [local_schema]
