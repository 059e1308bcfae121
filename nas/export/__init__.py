"""Graph and weights to ONNX, TFLite and C."""
