# Updates averaged per effective step; SGD only (Wang et al., 2020).
defaults: [fednova_schema]
