# A constant rate.
# code: fl_experiments.optim.schedules.Schedule
defaults: [none_schema]
