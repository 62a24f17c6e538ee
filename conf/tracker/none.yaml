# Metrics go to the run's folder only.
# code: fl_experiments.app.run.trackers.none
defaults: [none_schema]
