"""Describes, as data, how each model family marks its thinking and writes its tool calls.

`schema.py` says what a format holds, and `builtin.toml` lists the built-in ones. `detect.py` picks the format of a
model, and `table.py` compiles it for the splitter. `syntax.py` and `syntaxes.toml` describe tool calls in the same way.
"""
