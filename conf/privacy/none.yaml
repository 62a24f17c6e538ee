# No clipping and no noise.
# name: No privacy
defaults: [none_schema]
