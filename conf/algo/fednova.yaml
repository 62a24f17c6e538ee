# Updates averaged per effective step; SGD only (Wang et al., 2020).
# name: FedNova
defaults: [fednova_schema]
