# The server trains a shared head on the clients' class means. Models may differ (Yi et al., 2023).
# name: FedGH
# uses: client_models
# code: fl_experiments.algorithms.different_models.fedgh.FedGh
defaults: [fedgh_schema]
server_lr: 0.01  # [at least 0] the learning rate of the server's SGD
server_epochs: 1  # [at least 1] its passes over a round's class means
server_batch_size: 10  # [at least 1] the class means in a step
