# Natural where the data names its clients, else Dirichlet for class labels, else IID.
# symbols: {alpha: α}
# code: fl_experiments.data.partitions.Auto
defaults: [auto_schema]
clients: null  # [int; at least 1] null: 20, or fewer if the rows are too few
alpha: null  # [float; above 0] Dirichlet's; null: 0.5
seed: null  # [int; at least 0] of the whole split; null: the run's
