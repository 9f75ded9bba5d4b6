"""Implements the Chat Completions API."""
