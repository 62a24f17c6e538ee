# Some clients have wrong labels in their training rows. Validation and test rows keep the true ones.
defaults: [label_noise_schema]
fraction: 0.5  # the share of the clients that are noisy
rate: 0.4  # the chance that such a client's label becomes one of the other classes, each equally likely
