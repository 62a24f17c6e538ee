label_map: null  # [mapping] new names for labels, as {OLD:NEW} or {NEW:[OLD,OLD]}; OLD:null leaves those rows out
new_classes: refuse  # [refuse | skip | add] a class that only test or validation rows have: refuse, skip its rows, or add it so that they count as mistakes
missing_labels: null  # [any] which of NA, N/A and NULL mean a missing label, as [NA] or []; null: all among numbers, and refuse among words
lookalikes: refuse  # [refuse | merge | keep] labels or clients that differ only in letter case, spacing or a full stop
scale_targets: true  # standardise regression targets by the training rows
