"""Talks to the engines. It chooses a backend, probes its models, builds engine requests and reads their streams."""
