"""Splits a model's raw output into thinking, answer and tool calls, and counts the tokens of the thinking.

`start.py` finds the state in which the prompt leaves the model. A reader (`readers/`) then turns each step of the
engine's stream into marked text, which `splitter.py` turns into spans. If the stream was too coarse for an exact count,
`recount.py` counts again from the ids. `formats/table.py` defines *atom* and *marked text*.
"""
