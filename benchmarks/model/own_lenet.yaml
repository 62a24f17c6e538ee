_target_: networks.LeNet
