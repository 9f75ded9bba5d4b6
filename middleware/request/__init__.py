"""Describes what a client asked for, and plans the controls that apply to it."""
