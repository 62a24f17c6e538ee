# Some clients have wrong labels in their training rows. Validation and test rows keep the true ones.
# code: fl_experiments.data.shifts.LabelNoise
defaults: [label_noise_schema]
fraction: 0.5  # [from 0 to 1] the share of the clients that are noisy
rate: 0.4  # [from 0 to 1] the chance that such a client's label becomes one of the other classes, each equally likely
