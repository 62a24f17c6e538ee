"""The kernels that Numba compiles. They work on flat float32 arrays, take any shape, and hold no Python lock."""
