"""Keeps state in the proxy's own process, for a proxy that has no Redis."""
