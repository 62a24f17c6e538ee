# Successive halving: in each cell of a sweep's table, the settings that validate worse stop early.
defaults: [halving_schema]
seeds: 2  # the settings compete on so many of the seeds; the winner then runs on all
