# Keys of the Hugging Face models.
name: null  # a model on the hub, or a folder; required
save_base: true  # false: save hashes in place of the tensors that stay the base model's, and write no pretrained/
lora:
  rank: 0  # up to 4096; 0 trains the whole model
  alpha: 16.0  # the adapters are scaled by alpha / rank
  dropout: 0.0  # in front of the adapters
  targets: null  # names of the layers to adapt; null: the usual ones for the architecture
