# The coordinate-wise mean without the extremes (Yin et al., 2018).
# name: Trimmed mean
defaults: [trimmed_mean_schema]
fraction: 0.2  # the share of the cohort that is cut at each end
