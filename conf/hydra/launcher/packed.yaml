# Runs a sweep's jobs side by side, and merges their training.
_target_: fl_experiments.engines.packing.run_together
at_once: 32  # jobs in memory at a time, in all processes together
processes: null  # processes that share the jobs; null: as many as the cores and the memory allow, or one on a GPU
