# Ordinary training on all clients' training rows. A round is an epoch.
# name: Centralized
# code: fl_experiments.rounds.centralized.Centralized
defaults: [centralized_schema]
