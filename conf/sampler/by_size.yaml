# Clients are drawn in proportion to their training rows, without replacement. Set weighting=uniform, or size counts twice.
defaults: [by_size_schema]
