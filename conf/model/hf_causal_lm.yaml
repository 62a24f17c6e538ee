# A transformers model that predicts the next token.
defaults: [hf_causal_lm_schema, _pretrained]
