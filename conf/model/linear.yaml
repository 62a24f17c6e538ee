# One weight matrix and one bias.
defaults: [linear_schema]
