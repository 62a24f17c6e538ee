# The point with the least sum of distances to the updates, also called RFA (Pillutla et al., 2022).
# name: Geometric median
# code: fl_experiments.parts.robustness.reducers.GeometricMedian
defaults: [geometric_median_schema]
iterations: 8  # [from 1 to 10000] Weiszfeld's steps, from 0
smoothing: 1.0e-6  # [at least 1e-30] a shorter distance counts as this one
