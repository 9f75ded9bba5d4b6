"""Stores what outlives a request: remembered thinking, sessions and resumable streams."""
