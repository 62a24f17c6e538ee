# Classification, multi-label, regression, segmentation, forecasting or language modelling, as the data and the model say.
# code: fl_experiments.tasks.choice.choose_task
defaults: [auto_schema]
permute: null  # [list of int; at least 0] the order in which the model takes the axes (batch, time, ...) of sequences; null: time first
