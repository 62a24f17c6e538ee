# The weighted mean of the clients' models (McMahan et al., 2017).
# name: FedAvg
# code: fl_experiments.algorithms.fedavg.FedAvg
defaults: [fedavg_schema]
