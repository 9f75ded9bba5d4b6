"""Runs the proxy: its HTTP routes, command line, settings and logs, and the lifecycle of a request."""
