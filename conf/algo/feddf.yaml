# The server distils the cohort's models on its own rows. They may differ, by client_models (Lin et al., 2020).
# name: FedDF
# symbols: {temperature: T, steps: distillation steps, lr: distillation rate}
# uses: client_models
# code: fl_experiments.algorithms.different_models.feddf.FedDf
defaults: [feddf_schema]
steps: 50  # [at least 0] the server's steps of Adam in each round; 0 is FedAvg
lr: 0.001  # [at least 0] Adam's first learning rate, which falls along a cosine
batch_size: 128  # [at least 1] the server's rows in a step
temperature: 1.0  # [above 0] divides the logits of the teachers and of the student
