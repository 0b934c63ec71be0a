"""ONNX export, quantization and inference."""
