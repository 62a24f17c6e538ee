# Control variates against client drift; plain SGD only (Karimireddy et al., 2020).
# name: SCAFFOLD
defaults: [scaffold_schema]
