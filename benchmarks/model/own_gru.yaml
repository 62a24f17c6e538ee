_target_: networks.LineReader
kind: GRU
width: 32
depth: 1
