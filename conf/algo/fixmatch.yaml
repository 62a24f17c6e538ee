# Semi-supervised: each local step also learns the model's own confident predictions for unlabelled rows (Sohn et al., 2020).
# name: FixMatch
# symbols: {threshold: τ}
# code: fl_experiments.algorithms.few_labels.fixmatch.FixMatch
defaults: [fixmatch_schema]
threshold: 0.95  # [from 0 to 1] an unlabelled row is kept if its largest probability on the weak view is at least this
weight: 1.0  # [at least 0] λ, the weight of the mean loss of the unlabelled rows; 0 is FedAvg on the weak view
unlabelled_ratio: 2  # [from 1 to 1000] the unlabelled rows in a batch for each labelled one
pad: null  # [int; at least 0] pixels by which the weak view shifts an image; null: a fourteenth of its side
mirror: true  # whether the weak view flips images, where that keeps their label (never digits)
noise: 0.1  # [at least 0] standard deviation of the weak view's noise on vectors
magnitude: 0.5  # [from 0 to 1] the strong view's strength; on vectors, half of it is the share of features masked
