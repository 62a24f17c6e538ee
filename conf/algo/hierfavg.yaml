# Edge servers average their own clients, and the cloud averages the edges (Liu et al., 2020).
# name: HierFAVG
# symbols: {edge_rounds: κ₂}
# code: fl_experiments.algorithms.topologies.hierfavg.HierFavg
defaults: [hierfavg_schema]
edges: 2  # [at least 1; resource] the number of edge servers, to which the clients are assigned in turn
edge_rounds: 2  # [from 1 to 10000] the rounds of each edge server in one round of the cloud
