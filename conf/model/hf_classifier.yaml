# A transformers model with a classification head.
defaults: [hf_classifier_schema, _pretrained]
