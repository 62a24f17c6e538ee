# @package _global_
# FedLabels on digits with scarce, skewed labels: about six on each of ten clients. algo=fedavg is the baseline.
defaults:
  - override /algo: fedlabels
  - override /scheduler: warmup_cosine
rounds: 150
data: {labelled_fraction: 0.05}
partition: {clients: 10, alpha: 0.1}
local: {steps: 5, batch_size: 16}
optimizer: {lr: 0.3}  # the best on the validation rows of seeds 0 to 4, for FedAvg as for FedLabels
algo: {threshold: 0.5, student_steps: 5, pad: 0, anchor_weight: 0}
eval: {every: 10}
