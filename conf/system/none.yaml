# No time is simulated. Under an asynchronous algorithm, every job takes equally long.
defaults: [none_schema]
