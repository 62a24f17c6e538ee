# The point with the least sum of distances to the updates, also called RFA (Pillutla et al., 2022).
# name: Geometric median
defaults: [geometric_median_schema]
iterations: 8  # Weiszfeld's steps, from 0
smoothing: 1.0e-6  # a shorter distance counts as this one
