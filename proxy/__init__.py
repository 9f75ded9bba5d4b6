"""HTTP, the command line, settings, logs, and the lifecycle of a request."""
