# One minus the soft Dice score of each image, averaged over the classes but the background.
# name: Dice
# code: fl_experiments.tasks.losses.Dice
defaults: [dice_schema]
reduction: mean  # [mean | sum | batchmean] mean or sum
cross_entropy: 0.0  # [at least 0] add so many times the image's mean cross entropy
