# Clients are drawn in proportion to their training rows, without replacement. Set weighting=uniform, or size counts twice.
# name: By size
defaults: [by_size_schema]
