# The weighted mean. It streams, so memory does not grow with the cohort.
defaults: [mean_schema]
