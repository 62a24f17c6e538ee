# A client trains its own head, and then the shared body as the local keys say (Collins et al., 2021).
# name: FedRep
# code: fl_experiments.algorithms.personal.fedrep.FedRep
defaults: [fedrep_schema]
head_epochs: 10  # [at least 1] passes over a client's rows in which only the head trains
