"""Turns the steps of an engine's output into events, and decides where to cut or stop it."""
