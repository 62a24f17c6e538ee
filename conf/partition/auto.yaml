# Natural where the data names its clients, else Dirichlet for class labels, else IID.
# symbols: {alpha: α}
defaults: [auto_schema]
clients: null  # null: 20, or fewer if the rows are too few
alpha: null  # Dirichlet's; null: 0.5
seed: null  # of the whole split; null: the run's
