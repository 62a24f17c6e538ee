# A transformers model for images with a classification head, and the model's own preprocessing.
# code: fl_experiments.models.vision.ImageClassifier
defaults: [hf_image_classifier_schema, _pretrained]
size: null  # [int; from 8 to 4096] the side, in pixels, to which the preprocessing brings images; null: the model's own, often 224
pretrained: true  # false: the same architecture from random weights
head: by_name  # [by_name | by_position | new] for a head with as many outputs as the data: match its labels by_name or by_position, or take a new one
align_crop: true  # narrow augment.crop by about a pixel if an exported image processor could not repeat it otherwise
