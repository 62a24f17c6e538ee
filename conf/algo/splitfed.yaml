# Split learning: clients train the front of the model, and the server the back (Thapa et al., 2022).
# name: SplitFed
# symbols: {version: version, client_layers: client layers}
# code: fl_experiments.algorithms.topologies.splitfed.SplitFed
defaults: [splitfed_schema]
client_layers: 1  # [at least 0; resource] how many trainable layers the front has; a normalisation layer counts as one
version: 2  # [from 1 to 2; method] 1: the server has a back for each client, and averages them; 2: one back serves the clients one after another
