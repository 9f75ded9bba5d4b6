"""Defines the settings, and reads them from flags, variables and a file."""
