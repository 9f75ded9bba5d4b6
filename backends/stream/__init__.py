"""Reads an engine's reply, from its bytes to the steps of its choices."""
