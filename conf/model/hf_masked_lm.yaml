# A transformers model that predicts masked tokens.
defaults: [hf_masked_lm_schema, _pretrained]
mask_probability: 0.15  # the share of tokens that are predicted
