# For params.lr_scale or params.decay_scale.
match: ???  # [str] a pattern of tensors
scale: ???  # [float; at least 0] the multiple for them
