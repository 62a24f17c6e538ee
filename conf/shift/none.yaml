# The clients' rows stay as the data has them.
# code: fl_experiments.data.shifts.none
defaults: [none_schema]
