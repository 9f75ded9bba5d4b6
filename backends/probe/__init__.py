"""Learns how a model and its engine behave, by asking the engine."""
