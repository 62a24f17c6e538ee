# The control for semi-supervised methods: FedAvg on the strong view of the labelled rows alone.
# name: Strong view
# code: fl_experiments.algorithms.few_labels.strong_view.StrongView
defaults: [strong_view_schema]
pad: null  # [int; at least 0] pixels by which the weak view shifts an image; null: a fourteenth of its side
mirror: true  # whether the weak view flips images, where that keeps their label (never digits)
noise: 0.1  # [at least 0] standard deviation of the weak view's noise on vectors
magnitude: 0.5  # [from 0 to 1] the strong view's strength; on vectors, half of it is the share of features masked
