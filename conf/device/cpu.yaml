# The CPU.
defaults: [cpu_schema, _machine]
