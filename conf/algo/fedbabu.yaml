# Only the body trains, and each client fine-tunes all layers to be scored (Oh et al., 2022).
# name: FedBABU
# code: fl_experiments.algorithms.personal.fedbabu.FedBabu
defaults: [fedbabu_schema]
finetune_epochs: 10  # [at least 1] passes of fine-tuning over a client's training rows, at every evaluation
finetune_lr: null  # [float; above 0] the learning rate of that fine-tuning; null: optimizer.lr
