# Fairness: clients with a higher loss count more (Li et al., 2020). The paper has sampler=by_size.
defaults: [qffl_schema]
q: 1.0  # a client counts as its loss to this power; 0 is FedAvg with weighting=uniform
