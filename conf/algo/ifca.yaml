# Clustered: each client trains the server's model that fits its rows best (Ghosh et al., 2020).
# name: IFCA
# symbols: {clusters: k}
# code: fl_experiments.algorithms.personal.ifca.Ifca
defaults: [ifca_schema]
clusters: 2  # [from 1 to 1000] the models that the server keeps
start: copies  # [copies | reinitialised] of the run's first model, among which the first clients are dealt out; reinitialised: all but one are drawn anew, for untrained weights only
