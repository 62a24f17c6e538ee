# Simulated time, with each client's speed, bandwidth and availability from a table.
# code: fl_experiments.parts.timing.trace.Trace
defaults: [trace_schema, _system]
path: null  # [path] a table with any of the columns client, speed, bandwidth, download_bandwidth, availability and dropout
