# Synthetic(α, β) of the FedProx paper: each client has its own softmax model and its own inputs.
# name: Synthetic
# symbols: {alpha: α, beta: β}
defaults: [synthetic_schema, _splitting]
alpha: 1.0  # spread of the clients' model means; as in the paper, it shifts all logits alike
beta: 1.0  # spread of the clients' input means
iid: false  # one model and one input distribution for all
clients: 30  # how many to make
features: 60  # inputs of a row
classes: 10  # labels
rows: null  # rows of each client; null: 50 + lognormal(4, 2)
on_demand: false  # make a client's rows whenever they are needed, for millions of clients
seed: 0  # of the data; the run's seed does not change it
