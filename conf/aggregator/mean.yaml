# The weighted mean. It streams, so memory does not grow with the cohort.
# name: Mean
defaults: [mean_schema]
