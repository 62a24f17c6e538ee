# One weight matrix and one bias.
# name: Linear
defaults: [linear_schema]
