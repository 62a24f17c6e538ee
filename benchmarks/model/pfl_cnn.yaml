_target_: networks.DropoutCnn
channels: 3
side: 32
