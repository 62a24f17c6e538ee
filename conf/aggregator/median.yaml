# The coordinate-wise median (Yin et al., 2018).
defaults: [median_schema]
