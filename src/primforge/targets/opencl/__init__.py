"""Any device with OpenCL 1.2, through pyopencl."""
