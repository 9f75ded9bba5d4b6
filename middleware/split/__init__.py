"""Splits a model's raw output into thinking, answer and tool calls."""
