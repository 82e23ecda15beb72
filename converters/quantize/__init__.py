"""Calibration, quantization of weights and activations, and the measurement of what they cost in accuracy."""
