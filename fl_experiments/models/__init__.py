"""Built-in models, each a function of the data's `Spec`."""
