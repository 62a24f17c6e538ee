_target_: networks.LoraMlp
hidden: 32
rank: 8
