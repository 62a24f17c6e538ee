# Robust: the server weighs each update by its cosine with one from the server's own rows (Cao et al., 2021).
# name: FLTrust
# code: fl_experiments.algorithms.global_model.fltrust.FlTrust
defaults: [fltrust_schema]
