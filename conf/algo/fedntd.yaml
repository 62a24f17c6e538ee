# Clients distil the global model's view of the classes that are not the true one (Lee et al., 2022).
# name: FedNTD
# symbols: {beta: β, temperature: T}
# code: fl_experiments.algorithms.global_model.fedntd.FedNtd
defaults: [fedntd_schema]
beta: 1.0  # [at least 0] the weight of the distillation loss
temperature: 1.0  # [above 0] divides the logits of both models in that loss
