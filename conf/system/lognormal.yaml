# Simulated time, with heavy-tailed speeds and bandwidths.
# code: fl_experiments.parts.timing.system.LogNormal
defaults: [lognormal_schema, _system]
sigma: 1.0  # [from 0 to 10] the standard deviation of their logarithms; at 1, one client in ten is over 3.6 times slower than the median
