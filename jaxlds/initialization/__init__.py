"""Initial parameters for a fit, estimated from the data alone, in NumPy and outside `jit`."""
