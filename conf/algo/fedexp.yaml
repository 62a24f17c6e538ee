# The server extrapolates where the updates disagree (Jhunjhunwala et al., 2023). The mean of its last two models is scored.
# name: FedExP
# symbols: {epsilon: ε}
# code: fl_experiments.algorithms.global_model.fedexp.FedExp
defaults: [fedexp_schema]
epsilon: 0.001  # [above 0] is added to the squared norm of the mean update, and so limits the server's rate
