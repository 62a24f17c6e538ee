# Keys of the Hugging Face models.
name: null  # [path] a model on the hub, or a folder; required
save_base: true  # false: save hashes in place of the tensors that stay the base model's, and write no pretrained/
lora:
  rank: 0  # [at least 0] up to 4096; 0 trains the whole model
  alpha: 16.0  # [above 0; tuned] the adapters are scaled by alpha / rank
  dropout: 0.0  # [at least 0 and below 1; tuned] in front of the adapters
  targets: null  # [list of str] names of the layers to adapt; null: the usual ones for the architecture
