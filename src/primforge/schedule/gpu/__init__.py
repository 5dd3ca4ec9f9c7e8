"""Schedules for any GPU: CUDA and OpenCL run the same ones."""
