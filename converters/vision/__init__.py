"""Converts a checkpoint's vision encoder and its adapter. Each family is one file in `families/`."""
