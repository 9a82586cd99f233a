"""A policy as one ONNX file or one C file."""
