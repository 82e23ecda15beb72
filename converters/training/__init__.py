"""Distills an MTP head from a model, on training data that the model generates itself. Start at `pipeline.py`."""
