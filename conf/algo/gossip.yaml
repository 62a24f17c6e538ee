# No server: each node averages its model with its neighbours' in the topology (Lian et al., 2017; Sun et al., 2022).
# name: Gossip
# uses: topology
# code: fl_experiments.algorithms.topologies.gossip.Gossip
defaults:
  - gossip_schema
  - _everyone@_global_
  - override /topology@_global_.topology: ring
