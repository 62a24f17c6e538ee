# Dynamic gradient aggregation: client weights are a softmax of −beta × a statistic (Dimitriadis et al., 2021).
# name: DGA
# symbols: {beta: β}
# code: fl_experiments.algorithms.global_model.dga.Dga
defaults: [dga_schema]
beta: 1.0  # the softmax's inverse temperature; 0 weighs all clients alike
statistic: loss  # [loss | mean | magnitude | norm | variance] the client's training loss, or its gradients' mean, magnitude, norm or variance
late_probability: 0.0  # [from 0 to 1] the chance that an update arrives one round late
