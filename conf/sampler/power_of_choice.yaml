# Of candidates drawn by size, those with the highest loss train (Cho et al., 2022). The paper has weighting=uniform.
# name: Power-of-Choice
defaults: [power_of_choice_schema]
candidates: null  # clients that are asked for their loss; null: twice clients_per_round
