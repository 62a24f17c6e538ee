_target_: networks.Vit
