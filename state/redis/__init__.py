"""Keeps state in Redis, where all replicas share it."""
