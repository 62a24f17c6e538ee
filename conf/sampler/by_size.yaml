# Clients are drawn in proportion to their training rows, without replacement. Set weighting=uniform, or size counts twice.
# name: By size
# code: fl_experiments.algorithms.samplers.by_size.by_size
defaults: [by_size_schema]
