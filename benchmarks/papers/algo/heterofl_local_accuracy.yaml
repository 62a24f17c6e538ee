_target_: heterofl_mnist.WithLocalAccuracy
widths: [1.0]
scaler: true
mask_classes: true
redraw: true
every: ${eval.every}
