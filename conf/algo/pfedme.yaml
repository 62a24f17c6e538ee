# Personal models from Moreau envelopes (Dinh et al., 2020). server_optimizer.lr is the paper's β.
# name: pFedMe
# symbols: {lam: λ}
defaults: [pfedme_schema]
lam: 15.0  # ties the personal model to the local one; keep lam times optimizer.lr below 2
personal_steps: 5  # gradient steps of the personal model on each batch
personal_lr: 0.01  # their rate; keep lam times it below 2
personal_decay: 0.001  # their weight decay
