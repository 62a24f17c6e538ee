"""The kernels that Numba compiles. They work on flat float32 arrays, take any shape, and release the GIL.

A name such as `at_x` is the gradient of the loss with respect to `x`.
"""
