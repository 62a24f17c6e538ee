# Stacked where that works and pays, else loop. The log says which, and why.
defaults: [auto_schema]
block: null  # the most clients in one request; null: by the model's size and the device
