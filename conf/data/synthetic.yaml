# Synthetic(α, β) of the FedProx paper: each client has its own softmax model and its own inputs.
# name: Synthetic
# symbols: {alpha: α, beta: β}
# code: fl_experiments.data.sources.synthetic.synthetic
defaults: [synthetic_schema, _splitting]
alpha: 1.0  # [at least 0] spread of the clients' model means; as in the paper, it shifts all logits alike
beta: 1.0  # [at least 0] spread of the clients' input means
iid: false  # one model and one input distribution for all
clients: 30  # [at least 1 and at most the limit on clients] how many to make
features: 60  # [at least 1 and at most the limit on features] inputs of a row
classes: 10  # [at least 2 and at most the limit on classes] labels
rows: null  # [int; at least 1 and at most the limit on rows] rows of each client; null: 50 + lognormal(4, 2)
on_demand: false  # make a client's rows whenever they are needed, for millions of clients
seed: 0  # [at least 0] of the data; the run's seed does not change it
