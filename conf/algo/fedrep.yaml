# A client trains its own head, and then the shared body as the local keys say (Collins et al., 2021).
# name: FedRep
defaults: [fedrep_schema]
head_epochs: 10  # passes over a client's rows in which only the head trains
