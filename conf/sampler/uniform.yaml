# Clients are drawn without replacement.
# name: Uniform
# code: fl_experiments.rounds.cohort.uniform
defaults: [uniform_schema]
