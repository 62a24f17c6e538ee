# No clipping and no noise.
defaults: [none_schema]
