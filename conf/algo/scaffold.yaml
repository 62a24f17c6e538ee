# Control variates against client drift; plain SGD only (Karimireddy et al., 2020).
# name: SCAFFOLD
# code: fl_experiments.algorithms.global_model.scaffold.Scaffold
defaults: [scaffold_schema]
