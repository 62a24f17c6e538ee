# @package _global_
# Fashion-MNIST with 2% of the labels: 1,181 to train on, and 900 to validate. Choose algo=fedlabels or algo=fedavg.
defaults:
  - override /data: fashion_mnist
rounds: 150
data: {labelled_fraction: 0.02, val_fraction: 0.015}
model: {hidden: [128]}
eval: {every: 10}
checkpoint: {every: 50}
