"""From a config to a trainer: starting, resuming and predicting."""
