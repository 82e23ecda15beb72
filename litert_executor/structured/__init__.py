"""JSON schemas, and the grammars that constrain text to them.

A schema is a set of values, and its grammar takes every usual spelling of each value. A schema goes this way:

1. schema.py reads it into a graph of `Node`s (nodes.py).
2. shapes.py multiplies the nodes out into *shapes*. A shape is a set of values of one JSON type (strings.py,
   numbers.py, containers.py), which can say whether the start of a value can still be finished.
3. syntax.py or python_syntax.py makes a grammar of the shapes, and grammar.py matches text against it, a character at
   a time.
"""
