"""Packs the graphs and their metadata into a bundle, and compiles a bundle for a chip."""
