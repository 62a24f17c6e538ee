# One client at a time: any module, any torch optimizer.
# code: fl_experiments.engines.choice.loop
defaults: [loop_schema]
block: null  # [int; at least 1] the most clients in one request; null: by the model's size and the device
