"""Distills an MTP head from a model, on text that the model writes itself."""
