# A personal mixture of own and global weights; plain SGD only (Deng et al., 2020).
# name: APFL
# symbols: {alpha: α}
# code: fl_experiments.algorithms.personal.apfl.Apfl
defaults: [apfl_schema]
alpha: 0.5  # [from 0 to 1] the share of the own weights
adaptive: false  # whether each client learns its alpha
alpha_steps: 1  # [int or null; at least 1] with adaptive, alpha moves in this many steps at the start of a round; null: in all steps, which takes it to 0 for many clients
