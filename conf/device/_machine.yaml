# Keys of every device.
threads: null  # [int; at least 1] CPU threads; null: by the model's size and the idle cores
dtype: float32  # [float32 | float64 | bfloat16] float32, float64, or bfloat16 for mixed precision
deterministic: null  # [bool] whether a GPU must repeat its results exactly, as a CPU always does; true: or refuse the run; false: take faster kernels; null: wherever torch can
