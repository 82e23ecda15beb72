"""Turns Hugging Face checkpoints into bundles. The only package that needs torch; `python -m converters` runs it."""
