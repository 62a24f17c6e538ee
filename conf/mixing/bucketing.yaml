# Before the aggregator, the uploads are averaged in random buckets (Karimireddy et al., 2022).
# name: Bucketing
defaults: [bucketing_schema]
size: 2  # uploads in a bucket
