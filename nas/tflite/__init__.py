"""The TFLite format: int8 quantisation, reading and writing files, and running them on the host."""
