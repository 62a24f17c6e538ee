# @package _global_
# Defences by attacks on Fashion-MNIST: 25 clients of skewed classes, of which 5 are faulty.
defaults:
  - override /data: fashion_mnist
  - override /partition: dirichlet
rounds: 40
clients_per_round: 25
data: {val_fraction: 0}  # nothing is tuned
partition: {clients: 25, alpha: 1}
model: {hidden: [32]}
local: {steps: 4, batch_size: 32}
optimizer: {lr: 0.2}
eval: {every: 40}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      aggregator: mean,median,trimmed_mean,krum,geometric_median,bulyan,centered_clip
      aggregator.fraction: 0.2
      mixing: none,nnm
      faults.fraction: 0,0.2
      faults.kind: sign_flip,label_flip,noise,alie,ipm,backdoor
      faults.scale: 5  # the cohort's size over the number of attackers, which lets them outweigh the mean
      seed: 0,1,2
