# Uniform quantization between each tensor's extremes.
defaults: [quantize_schema]
bits: 8  # for each value
stochastic: false  # round at random, without bias, instead of to the nearest level
