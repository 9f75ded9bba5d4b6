"""Tests of all that is stored: thinking, sessions and resumable streams."""
