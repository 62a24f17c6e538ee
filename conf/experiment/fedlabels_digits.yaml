# @package _global_
# FedLabels on digits with scarce, skewed labels: about six on each of ten clients. algo=fedavg is the baseline.
defaults:
  - override /algo: fedlabels
  - override /scheduler: warmup_cosine
rounds: 150
data: {labelled_fraction: 0.05}
partition: {clients: 10, alpha: 0.1}
local: {steps: 5, batch_size: 16}
# On the validation rows of seeds 0 to 4, 0.3 is the best rate for both. For fixmatch and strong_view it is 0.5.
optimizer: {lr: 0.3}
algo: {threshold: 0.5, student_steps: 5, pad: 0, anchor_weight: 0}
eval: {every: 10}
