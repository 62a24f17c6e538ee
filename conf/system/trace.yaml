# Simulated time, with each client's speed, bandwidth and availability from a table.
defaults: [trace_schema, _system]
path: null  # a table with any of the columns client, speed, bandwidth, download_bandwidth, availability and dropout
