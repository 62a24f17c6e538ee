# @package _global_
# Fashion-MNIST with 2% of the labels to train on, and 1.5% to validate. Choose algo=fedlabels or algo=fedavg.
defaults:
  - override /data: fashion_mnist
  - override /scheduler: warmup_cosine
rounds: 100
data: {labelled_fraction: 0.02, val_fraction: 0.015}
partition: {clients: 10}
model: {hidden: [128]}
eval: {every: 10}
checkpoint: {every: 50}
