# Each client's inputs get Gaussian noise of its own strength, drawn once for each row.
defaults: [noise_schema]
std: 0.3  # the noisiest client's standard deviation; those of the others are evenly spaced from 0
