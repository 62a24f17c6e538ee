# No clipping and no noise.
# name: No privacy
# code: fl_experiments.parts.privacy.gaussian.none
defaults: [none_schema]
