# A shared model with a balanced softmax, and a personal head that adds to its logits (Chen and Chao, 2022).
# name: FedRoD
# code: fl_experiments.algorithms.personal.fedrod.FedRod
defaults: [fedrod_schema]
