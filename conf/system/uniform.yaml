# Simulated time, with speeds and bandwidths that are drawn from a uniform distribution.
# code: fl_experiments.parts.timing.system.Uniform
defaults: [uniform_schema, _system]
spread: 0.5  # [at least 0 and below 1] they lie between 1 − spread and 1 + spread times the typical ones; 0 makes them equal
