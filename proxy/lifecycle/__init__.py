"""Runs one request from its choice of a backend to its last byte, whichever API it came through."""
