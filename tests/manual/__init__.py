"""Tests that keep the README and the manual true."""
