"""Derives graphs of any width from the one-row `decode` of a bundle in the CPU/GPU layout."""
