# @package _global_
# FedLabels at five temperatures against FedAvg on the same few labels: the study of fedlabels_temperature.
defaults:
  - fedlabels_temperature
