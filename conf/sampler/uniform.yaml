# Clients are drawn without replacement.
# name: Uniform
defaults: [uniform_schema]
