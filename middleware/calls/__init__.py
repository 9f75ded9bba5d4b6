"""Reads tool calls from a model's raw answer, for engines that have no tool parser.

`parser.py` is the one parser for every syntax. It finds a call's markers with `patterns.py`, and turns the arguments
into JSON with `literals.py` and `values.py`. `detect.py` finds the syntax that a template writes, `grammar.py` makes
the model keep to it, and `history.py` prepares earlier calls for the template.
"""
