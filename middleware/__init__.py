"""Holds the logic: formats, splitting, controls and each API's bytes. It does no I/O, and knows no engine."""
