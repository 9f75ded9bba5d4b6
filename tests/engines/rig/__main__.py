"""Build whatever is missing or outdated, or run one engine in the foreground."""

import argparse
import contextlib
import signal
import sys

from .cache import ENGINES, MODELS, set_up
from .server import SERVED_NAME, serve


def main():
    own, flags = sys.argv[1:], []
    if "--" in own:
        cut = own.index("--")
        own, flags = own[:cut], own[cut + 1 :]
    parser = argparse.ArgumentParser(prog="python -m tests.engines.rig", description=__doc__)
    run = parser.add_subparsers(dest="command").add_parser(
        "serve", help="run one engine until interrupted", epilog="Anything after -- goes to the engine."
    )
    run.add_argument("engine", choices=ENGINES)
    run.add_argument("--model", choices=MODELS, default="plain")
    run.add_argument("--port", type=int, help="default: any free port")
    args = parser.parse_args(own)
    if args.command is None:
        set_up()
        return

    # The engine has a process group of its own, so it would outlive an unhandled signal.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    print(f"Starting {args.engine}, which can take a minute or two", flush=True)
    with (
        contextlib.suppress(KeyboardInterrupt),
        serve(args.engine, args.model, flags, port=args.port) as engine,
    ):
        print(f"Serving {SERVED_NAME} at {engine.url} (log: {engine.log})", flush=True)
        status = engine.process.wait()
        sys.exit(f"{engine.name} exited with status {status}:\n{engine.log_tail()}")


if __name__ == "__main__":
    main()
