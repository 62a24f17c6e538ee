# Classification, multi-label, regression or language modelling, as the data and the model say.
defaults: [auto_schema]
permute: null  # the order in which the model takes the axes (batch, time, ...) of sequences; null: time first
