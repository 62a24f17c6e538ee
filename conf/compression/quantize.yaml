# Uniform quantization between each tensor's extremes.
# name: Quantised
# code: fl_experiments.parts.compression.Quantize
defaults: [quantize_schema]
bits: 8  # [from 1 to 16; method] for each value; not tuned, since that would pick the most
stochastic: false  # round at random, without bias, instead of to the nearest level
