# A transformers model with a classification head.
defaults: [hf_classifier_schema, _pretrained]
head: by_name  # for a head with as many outputs as the data: match its labels by_name or by_position, or take a new one
