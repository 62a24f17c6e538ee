# One client at a time: any module, any torch optimizer.
defaults: [loop_schema]
block: null  # the most clients in one request; null: by the model's size and the device
