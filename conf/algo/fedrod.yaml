# A shared model with a balanced softmax, and a personal head that adds to its logits (Chen and Chao, 2022).
# name: FedRoD
defaults: [fedrod_schema]
