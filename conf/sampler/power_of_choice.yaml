# Of candidates drawn by size, those with the highest loss train (Cho et al., 2022). The paper has weighting=uniform.
# name: Power-of-Choice
# code: fl_experiments.algorithms.samplers.power_of_choice.power_of_choice
defaults: [power_of_choice_schema]
candidates: null  # [int; at least 1] clients that are asked for their loss; null: twice clients_per_round
