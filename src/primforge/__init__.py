"""Deep-learning primitives whose kernels are generated at run time."""
