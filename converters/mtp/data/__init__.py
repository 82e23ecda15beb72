"""The text that a head is trained on, which the main model writes itself."""
