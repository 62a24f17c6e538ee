# Runs a sweep's jobs side by side in this process, and merges their training.
_target_: fl_experiments.engines.packing.run_together
at_once: 32  # jobs in memory at a time
