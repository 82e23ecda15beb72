"""The cache folder, the hub, and files that are written atomically."""
