# A sweep runs every setting to its end, on every seed.
defaults: [grid_schema]
