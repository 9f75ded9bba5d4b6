"""Writes the log and the metrics."""
