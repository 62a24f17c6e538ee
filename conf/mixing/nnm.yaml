# Nearest-neighbour mixing: before the aggregator, each upload becomes the mean of those near it (Allouah et al., 2023).
defaults: [nnm_schema]
fraction: 0.2  # the share of the cohort that may be faulty; each mean leaves out that many of the farthest
