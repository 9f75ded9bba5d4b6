"""Describes, as data, how each model family marks its thinking.

`schema.py` says what a format holds, and `builtin.toml` lists the built-in ones. `detect.py` picks the format of a
model, and `table.py` compiles it for the splitter.
"""
