# The weighted mean. It streams, so memory does not grow with the cohort.
# name: Mean
# code: fl_experiments.parts.aggregation.Mean
defaults: [mean_schema]
