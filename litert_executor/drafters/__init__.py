"""Guesses about the next tokens, in numpy alone."""
