"""Stores a stream as it is sent, so that a client can reconnect and another replica can finish it."""
