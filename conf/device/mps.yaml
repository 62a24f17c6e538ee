# An Apple GPU.
# code: fl_experiments.engines.machine.mps
defaults: [mps_schema, _machine]
