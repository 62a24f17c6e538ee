# Metrics go to the run's folder only.
defaults: [none_schema]
