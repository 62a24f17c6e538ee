# scikit-learn's 1,797 handwritten digits of 8 × 8 pixels. Needs no network.
# name: Digits
# code: fl_experiments.data.sources.digits.digits
defaults: [digits_schema, _splitting]
