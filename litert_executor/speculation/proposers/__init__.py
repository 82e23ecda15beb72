"""The built-in drafters. `drafter="NAME"` calls `make(setup) -> Proposer | None` in the file NAME.py here.

A new file is found by its name alone. `make` is called once for each request, and returns None for plain decoding.
"""
