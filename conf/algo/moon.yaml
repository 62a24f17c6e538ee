# A contrastive loss on the model's representation (Li et al., 2021).
# name: MOON
# symbols: {mu: μ, temperature: T}
defaults: [moon_schema]
mu: 1.0  # the weight of the contrastive loss
temperature: 0.5  # divides the cosine similarities
