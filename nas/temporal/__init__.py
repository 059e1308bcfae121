"""Temporal decoding of organ predictions, the transmit policy and the battery model."""
