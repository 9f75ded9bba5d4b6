"""Implements the `thinkproxy` command."""

import os
import sys

from proxy import signals


def main() -> None:
    """Runs the command. The imports take most of the start-up, so the process is made safe before them."""
    if sys.argv[1:2] == ["serve"]:
        signals.guard_start_up()
    _fill_standard_descriptors()
    from proxy.cli import commands

    commands.main()


def _fill_standard_descriptors() -> None:
    """Opens the null device in place of a closed standard stream, or a socket would get its number and the log."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
