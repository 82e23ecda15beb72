"""Schemas and grammars. A schema is a set of values, and a grammar takes every usual spelling of each of them.

schema.py reads a JSON schema. shapes.py, strings.py and numbers.py say which values it allows, and values.py follows
one value as it is written. grammar.py matches text, and syntax.py is the grammar of a value's text.
"""
