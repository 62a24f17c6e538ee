# One weight matrix and one bias.
# name: Linear
# code: fl_experiments.models.feedforward.linear
defaults: [linear_schema]
