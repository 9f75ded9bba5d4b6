"""Implements `thinkproxy demo`, which runs the real proxy in front of a mock engine."""
