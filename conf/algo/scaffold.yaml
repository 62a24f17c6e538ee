# Control variates against client drift; plain SGD only (Karimireddy et al., 2020).
defaults: [scaffold_schema]
