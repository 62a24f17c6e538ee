# Nearest-neighbour mixing: before the aggregator, each upload becomes the mean of those near it (Allouah et al., 2023).
# name: NNM
# code: fl_experiments.parts.robustness.mixing.NearestNeighbourMixing
defaults: [nnm_schema]
fraction: 0.2  # [at least 0 and below 0.5] the share of the cohort that may be faulty; each mean leaves out that many of the farthest
tie_tolerance: 1.0e-6  # [from 0 to 0.01] distances that differ by less than this share of an upload's length tie; 0 lets rounding decide
