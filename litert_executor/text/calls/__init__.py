"""The forms in which model families write tool calls. Each file reads one, and gives a grammar for it."""
