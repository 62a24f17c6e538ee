"""Arrays in the files of NumPy, MATLAB and HDF5."""
