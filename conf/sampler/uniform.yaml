# Clients are drawn without replacement.
defaults: [uniform_schema]
