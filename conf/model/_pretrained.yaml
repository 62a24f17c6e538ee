# Keys of the Hugging Face models.
name: null  # a model on the hub, or a folder; required
lora:
  rank: 0  # up to 4096; 0 trains the whole model
  alpha: 16.0  # the adapters are scaled by alpha / rank
  dropout: 0.0  # in front of the adapters
  targets: null  # names of the layers to adapt; null: peft's choice for the architecture
