# Ordinary training on all clients' training rows. A round is an epoch.
defaults: [centralized_schema]
