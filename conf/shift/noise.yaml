# Each client's inputs get Gaussian noise of its own strength, drawn once for each row.
# code: fl_experiments.data.shifts.Noise
defaults: [noise_schema]
std: 0.3  # [at least 0] the noisiest client's standard deviation; those of the others are evenly spaced from 0
