# Clustered: FedAvg in each cluster, which is split when its clients' updates disagree (Sattler et al., 2020).
# name: CFL
# symbols: {mean_below: ε₁, largest_above: ε₂}
# code: fl_experiments.algorithms.personal.cfl.Cfl
defaults: [cfl_schema]
mean_below: 0.4  # [at least 0] a cluster is split if the norm of its mean update is below this; see train/mean_update_norm
largest_above: 1.6  # [at least 0] a split also needs a client whose update has a norm above this; see train/largest_update_norm
burn_in: 20  # [at least 0] the number of first rounds in which no cluster is split
