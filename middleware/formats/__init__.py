"""Describes, as data, how each model family marks its thinking."""
