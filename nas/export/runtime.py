"""The documented import path of `TfliteModel`, which runs an exported `.tflite` file exactly as TFLite Micro does."""

from nas.tflite.interpreter import TfliteModel

__all__ = ["TfliteModel"]
