# A transformers model that predicts the next token.
# code: fl_experiments.models.pretrained.CausalLm
defaults: [hf_causal_lm_schema, _pretrained]
