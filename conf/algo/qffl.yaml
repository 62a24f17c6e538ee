# Fairness: clients with a higher loss count more (Li et al., 2020). The paper has sampler=by_size.
# name: q-FFL
# symbols: {q: q}
# code: fl_experiments.algorithms.global_model.qffl.QFfl
defaults: [qffl_schema]
q: 0.1  # [at least 0] a client counts as its loss to this power, and a larger q shortens the server's step; 0 is FedAvg with weighting=uniform
