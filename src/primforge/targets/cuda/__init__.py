"""NVIDIA GPUs, through NVRTC and the driver."""
