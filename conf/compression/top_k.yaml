# Only the largest coordinates are sent.
# name: Top-k
defaults: [top_k_schema]
fraction: 0.1  # the share that is sent
error_feedback: true  # a client adds what was left out to its next upload
