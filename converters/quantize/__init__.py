"""Calibration, and the recipes that turn float weights into integers."""
