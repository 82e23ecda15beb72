"""The bundle with its metadata, and its compilation for a chip."""
