_target_: networks.LineReader
kind: LSTM
width: 128
depth: 2
