_target_: networks.DropoutCnn
