# The weighted mean of the clients' models (McMahan et al., 2017).
# name: FedAvg
defaults: [fedavg_schema]
