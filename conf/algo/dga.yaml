# Dynamic gradient aggregation: client weights are a softmax of −beta × a statistic (Dimitriadis et al., 2021).
# name: DGA
# symbols: {beta: β}
defaults: [dga_schema]
beta: 1.0  # 0 weighs all clients alike
statistic: loss  # loss, or the gradients' mean, magnitude, norm or variance
late_probability: 0.0  # the chance that an update arrives one round late
