# Ordinary training on all clients' training rows. A round is an epoch.
# name: Centralized
# code: fl_experiments.rounds.centralized.Pooling
defaults: [centralized_schema]
