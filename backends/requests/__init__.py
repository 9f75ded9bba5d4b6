"""Builds the requests that go to an engine for one client's request."""
