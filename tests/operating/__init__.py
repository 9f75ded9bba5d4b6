"""Tests of what an operator sees: the command, settings, limits, logs and the pool."""
