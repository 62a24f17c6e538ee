# @package _global_
# Dynamic gradient aggregation with late updates, server replay, fall-back and gradient statistics.
defaults:
  - override /algo: dga
algo: {beta: 0.5, late_probability: 0.1}
replay: {fraction: 0.05, train: [output]}
select: {fall_back: true}
gradients: {statistics: true}
