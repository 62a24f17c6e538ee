# An Apple GPU.
defaults: [mps_schema, _machine]
