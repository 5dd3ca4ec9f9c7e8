"""What checks and measures the kernels."""
