# A transformers model with an encoder and a decoder, which answers a prompt.
# code: fl_experiments.models.pretrained.Seq2Seq
defaults: [hf_seq2seq_schema, _pretrained]
