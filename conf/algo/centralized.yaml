# Ordinary training on all clients' training rows. A round is an epoch.
# name: Centralized
defaults: [centralized_schema]
