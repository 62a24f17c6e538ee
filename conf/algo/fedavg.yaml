# The weighted mean of the clients' models (McMahan et al., 2017).
defaults: [fedavg_schema]
