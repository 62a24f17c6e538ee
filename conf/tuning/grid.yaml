# A sweep runs every setting to its end, on every seed.
# code: fl_experiments.app.sweep.halving.grid
defaults: [grid_schema]
