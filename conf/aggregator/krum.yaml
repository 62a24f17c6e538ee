# Multi-Krum (Blanchard et al., 2017).
# name: Krum
# code: fl_experiments.parts.robustness.reducers.Krum
defaults: [krum_schema]
fraction: 0.2  # [at least 0 and below 0.5] the share of the cohort that may be faulty
keep: null  # [int; at least 1] how many updates are averaged; null: all but the faulty share; 1 is plain Krum
tie_tolerance: 1.0e-6  # [from 0 to 0.01] distances that differ by less than this share of an upload's length tie; 0 lets rounding decide
