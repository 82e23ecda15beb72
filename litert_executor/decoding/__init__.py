"""The decode loop, and the rules that it follows."""
