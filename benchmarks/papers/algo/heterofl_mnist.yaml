_target_: heterofl_mnist.MeasuredWhenScored
widths: [1.0]
scaler: true
mask_classes: false
redraw: true
every: ${eval.every}
