"""Implements the `thinkproxy` command."""

from proxy.cli.commands import main

__all__ = ["main"]
