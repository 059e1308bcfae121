"""Evaluating any model on held-out patients: exports, and standalone `.tflite` and ONNX files."""
