# Uniform quantization between each tensor's extremes.
# name: Quantised
defaults: [quantize_schema]
bits: 8  # for each value
stochastic: false  # round at random, without bias, instead of to the nearest level
