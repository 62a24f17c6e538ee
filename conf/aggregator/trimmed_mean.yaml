# The coordinate-wise mean without the extremes (Yin et al., 2018).
# name: Trimmed mean
# code: fl_experiments.parts.robustness.reducers.TrimmedMean
defaults: [trimmed_mean_schema]
fraction: 0.2  # [at least 0 and below 0.5] the share of the cohort that is cut at each end
