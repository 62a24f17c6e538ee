# Updates averaged per effective step; SGD only (Wang et al., 2020).
# name: FedNova
# code: fl_experiments.algorithms.global_model.fednova.FedNova
defaults: [fednova_schema]
