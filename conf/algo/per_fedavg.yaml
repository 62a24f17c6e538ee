# Meta-learning: the model is trained to be good after one step on a client's rows (Fallah et al., 2020).
# name: Per-FedAvg
# symbols: {alpha: α, delta: δ}
# code: fl_experiments.algorithms.personal.per_fedavg.PerFedAvg
defaults: [per_fedavg_schema]
alpha: 0.05  # [at least 0] the learning rate of that step; optimizer.lr is the paper's β
hessian_free: false  # estimate the second-order term from two more gradients, rather than leave it out
delta: 0.001  # [above 0] with hessian_free, the step of the finite difference
