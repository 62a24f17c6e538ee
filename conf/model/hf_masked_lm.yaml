# A transformers model that predicts masked tokens.
# code: fl_experiments.models.pretrained.MaskedLm
defaults: [hf_masked_lm_schema, _pretrained]
mask_probability: 0.15  # [above 0 and at most 1] the share of tokens that are predicted
