# Also sends the settings and each round's metrics to Weights & Biases. Needs the extra wandb.
defaults: [wandb_schema]
project: null  # null: WANDB_PROJECT, else fl_experiments
entity: null  # the user or team; null: WANDB_ENTITY, else that of your login
mode: null  # online, or offline to write only to wandb/ in the run's folder; null: WANDB_MODE, else online
