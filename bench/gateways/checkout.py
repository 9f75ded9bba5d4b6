"""Runs the `thinkproxy` command of a given checkout: `python -P checkout.py FOLDER ARGUMENTS`.

It is run as a script and imports nothing from `bench`, because the other checkout has a `bench` of its own.
"""

import importlib
import sys
from pathlib import Path

_PACKAGES = ("backends", "middleware", "proxy", "state")


def run(folder: Path, arguments: list[str]) -> None:
    """Runs the command, unless one of the proxy's packages was imported from outside the folder.

    Python would silently take a package that the folder lacks from the installed thinkproxy.
    """
    sys.path.insert(0, str(folder))
    from proxy.cli import main

    for name in _PACKAGES:
        if list((package := importlib.import_module(name)).__path__) != [str(folder / name)]:
            sys.exit(f"{name} was imported from {', '.join(package.__path__)}, and not from {folder}")
    sys.argv = ["thinkproxy", *arguments]
    main()


if __name__ == "__main__":
    run(Path(sys.argv[1]).resolve(), sys.argv[2:])
