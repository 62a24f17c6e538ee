# Each client adds Gaussian noise to its clipped uploads.
defaults: [local_schema, _gaussian]
