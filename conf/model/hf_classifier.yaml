# A transformers model with a classification head.
# code: fl_experiments.models.pretrained.Classifier
defaults: [hf_classifier_schema, _pretrained]
head: by_name  # [by_name | by_position | new] for a head with as many outputs as the data: match its labels by_name or by_position, or take a new one
