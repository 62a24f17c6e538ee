# Clustered: each client trains the server's model that fits its rows best (Ghosh et al., 2020).
# name: IFCA
# symbols: {clusters: k}
# code: fl_experiments.algorithms.personal.ifca.Ifca
defaults: [ifca_schema]
clusters: 2  # [from 1 to 1000] how many models the server keeps
start: copies  # [copies | reinitialised] copies: all equal the run's first model, and the first clients are assigned to them at random; reinitialised: all but one are drawn anew, which suits only untrained weights
