"""Holds what the Responses and Messages APIs share. Both are translated into Chat, and both stream typed blocks."""
