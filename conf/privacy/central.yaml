# The server adds Gaussian noise to the sum of clipped uploads.
defaults: [central_schema, _gaussian]
