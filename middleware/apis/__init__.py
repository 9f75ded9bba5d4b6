"""Translates between each API's bytes and the proxy's own requests and events."""
