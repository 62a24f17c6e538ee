# Krum chooses updates, and each coordinate is averaged around their median (El Mhamdi et al., 2018).
# name: Bulyan
# code: fl_experiments.parts.robustness.reducers.Bulyan
defaults: [bulyan_schema]
fraction: 0.1  # [at least 0 and below 0.25] the share of the cohort that may be faulty; f such clients need a cohort of 4f + 3
tie_tolerance: 1.0e-6  # [from 0 to 0.01] distances that differ by less than this share of an upload's length tie; 0 lets rounding decide
