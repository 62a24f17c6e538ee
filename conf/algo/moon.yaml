# A contrastive loss on the model's representation (Li et al., 2021).
# name: MOON
# symbols: {mu: μ, temperature: T}
# code: fl_experiments.algorithms.global_model.moon.Moon
defaults: [moon_schema]
mu: 1.0  # [at least 0] the weight of the contrastive loss
temperature: 0.5  # [above 0] divides the cosine similarities
