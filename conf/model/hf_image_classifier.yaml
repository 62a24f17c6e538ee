# A transformers model for images with a classification head, and the model's own preprocessing.
defaults: [hf_image_classifier_schema, _pretrained]
size: null  # the side, in pixels, to which the preprocessing brings images; null: the model's own, often 224
pretrained: true  # false: the same architecture from random weights
