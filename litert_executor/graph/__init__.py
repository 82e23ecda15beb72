"""Reads and rewrites .tflite graphs, one pass a file."""
