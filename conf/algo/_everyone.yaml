# For an algorithm in whose rounds all clients take part, unless the config says otherwise.
clients_per_round: null
