# No time is simulated. Under an asynchronous algorithm, every job takes equally long.
# code: fl_experiments.parts.timing.system.none
defaults: [none_schema]
