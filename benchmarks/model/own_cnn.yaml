_target_: networks.Cnn
