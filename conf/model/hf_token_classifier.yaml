# A transformers model that gives each word a label.
# code: fl_experiments.models.pretrained.TokenClassifier
defaults: [hf_token_classifier_schema, _pretrained]
head: by_name  # [by_name | by_position | new] for a head with as many outputs as the data: match its labels by_name or by_position, or take a new one
