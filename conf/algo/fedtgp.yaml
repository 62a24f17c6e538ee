# FedProto with prototypes that the server trains, a margin apart. Models may differ (Zhang et al., 2024).
# name: FedTGP
# symbols: {lam: λ}
# uses: client_models
# code: fl_experiments.algorithms.different_models.fedtgp.FedTgp
defaults: [fedtgp_schema]
lam: 10.0  # [at least 0] the loss gains lam times the mean squared distance of the features from their class's prototype
predict: all_prototypes  # [own_prototypes | all_prototypes | trained_head] the nearest prototype of any class; own_prototypes: of a client's own classes; trained_head: by its last layer
server_lr: 0.01  # [at least 0] the learning rate of the server's SGD. The authors use the clients', which is 0.01; at 0.1 the prototypes do not settle
server_epochs: 100  # [at least 1] its passes over a round's class means, in batches of the clients' size
max_margin: 100.0  # [at least 0] the margin is the widest gap between a class and its nearest, but no more than this
