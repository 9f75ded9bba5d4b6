"""Measures what the proxy costs the front end of a real engine, which serves the puppet."""
