# Control variates against client drift, for SGD with or without momentum (Karimireddy et al., 2020).
# name: SCAFFOLD
# code: fl_experiments.algorithms.global_model.scaffold.Scaffold
defaults: [scaffold_schema]
