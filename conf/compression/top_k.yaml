# Only the largest coordinates are sent.
# name: Top-k
# code: fl_experiments.parts.compression.TopK
defaults: [top_k_schema]
fraction: 0.1  # [above 0 and at most 1; method] the share that is sent; not tuned, since that would pick the largest
error_feedback: true  # a client adds what was left out to its next upload
