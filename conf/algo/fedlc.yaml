# FedAvg with logits calibrated by each client's label counts (Zhang et al., 2022).
# name: FedLC
# symbols: {tau: τ}
# code: fl_experiments.algorithms.global_model.fedlc.FedLc
defaults: [fedlc_schema]
tau: 1.0  # [at least 0] in training, a logit is lowered by tau / (the client's rows of its class)^(1/4)
