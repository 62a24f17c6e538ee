# The CPU.
# code: fl_experiments.engines.machine.cpu
defaults: [cpu_schema, _machine]
