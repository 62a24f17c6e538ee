# The coordinate-wise median (Yin et al., 2018).
# name: Median
# code: fl_experiments.parts.robustness.reducers.Median
defaults: [median_schema]
