# A personal mixture of own and global weights; plain SGD only (Deng et al., 2020).
defaults: [apfl_schema]
alpha: 0.25  # the share of the own weights
adaptive: true  # whether each client learns its alpha
