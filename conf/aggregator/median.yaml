# The coordinate-wise median (Yin et al., 2018).
# name: Median
defaults: [median_schema]
