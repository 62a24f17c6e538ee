# Successive halving: in each cell of a sweep's table, the settings that validate worse stop early.
# code: fl_experiments.app.sweep.halving.Halving
defaults: [halving_schema]
seeds: 2  # [at least 1] the settings compete on so many of the seeds; the winner then runs on all
