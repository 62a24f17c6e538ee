# Also sends the settings and each round's metrics to Weights & Biases. Needs the extra wandb.
# code: fl_experiments.app.run.trackers.Wandb
defaults: [wandb_schema]
project: null  # [str] null: WANDB_PROJECT, else fl_experiments
entity: null  # [str] the user or team; null: WANDB_ENTITY, else that of your login
mode: null  # [online | offline] online, or offline to write only to wandb/ in the run's folder; null: WANDB_MODE, else online
