"""Scripts that build the package."""
