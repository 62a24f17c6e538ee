# Clients share each class's mean feature instead of weights, and predict the nearest (Tan et al., 2022).
# name: FedProto
# symbols: {lam: λ}
defaults: [fedproto_schema]
lam: 1.0  # the loss gains lam times the mean squared distance of the features from their class's prototype
predict: own_prototypes  # the nearest prototype of a client's own classes; all_prototypes: of any class; trained_head: by its last layer
