# Personal models from Moreau envelopes (Dinh et al., 2020). server_optimizer.lr is the paper's β.
# name: pFedMe
# symbols: {lam: λ}
# code: fl_experiments.algorithms.personal.pfedme.PFedMe
defaults: [pfedme_schema]
lam: 15.0  # [above 0] ties the personal model to the local one; keep lam times optimizer.lr below 2
personal_steps: 5  # [from 1 to 1000] gradient steps of the personal model on each batch
personal_lr: 0.01  # [above 0] their learning rate; keep lam times it below 2
personal_decay: 0.001  # [at least 0] their weight decay
