# The aggregator gets the uploads as they are.
# name: No mixing
# code: fl_experiments.parts.robustness.mixing.none
defaults: [none_schema]
