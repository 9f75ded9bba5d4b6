"""Writes the results as Markdown tables, as JSON and as a chart."""
