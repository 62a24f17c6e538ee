# Before the aggregator, the uploads are averaged in random buckets (Karimireddy et al., 2022).
# name: Bucketing
# code: fl_experiments.parts.robustness.mixing.Bucketing
defaults: [bucketing_schema]
size: 2  # [at least 1] uploads in a bucket
