"""Passes of the main model over fixed shapes, and the KV cache that they share."""
