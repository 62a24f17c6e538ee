# The faulty clients do what faults.kind says. An option of your own takes its place.
# code: fl_experiments.parts.robustness.faults.by_kind
defaults: [by_kind_schema]
