"""Run ONNX models."""
