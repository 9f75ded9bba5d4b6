"""Build whatever is missing or outdated, or run one engine in the foreground."""

import argparse
import contextlib
import signal
import sys

from tests.engines.puppet.families import FAMILIES

from .cache import ENGINES, set_up
from .puppets import serve_puppet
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
    run.add_argument("--family", choices=FAMILIES, help="serve the puppet as this family, not the trained model")
    run.add_argument("--old", action="store_true", help="serve the puppet in the engine's old release")
    run.add_argument("--reasoning-parser", action="store_true", help="turn on the engine's parser for the family")
    run.add_argument("--no-tool-parser", action="store_true", help="leave the family's tool parser off")
    run.add_argument("--port", type=int, help="default: any free port")
    args = parser.parse_args(own)
    if args.command is None:
        set_up()
        return
    if not args.family and (args.old or args.reasoning_parser or args.no_tool_parser):
        parser.error("those options need --family; for the trained model, give the engine's own flags after --")

    # The engine has a process group of its own, so it would outlive an unhandled signal.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    print(f"Starting {args.engine}, which can take a minute or two", flush=True)
    if args.family:
        parsers = {"tool_parser": not args.no_tool_parser, "reasoning_parser": args.reasoning_parser}
        running = serve_puppet(args.engine, args.family, old=args.old, **parsers, flags=flags, port=args.port)
    else:
        running = serve(args.engine, flags, port=args.port)
    with contextlib.suppress(KeyboardInterrupt), running as engine:
        print(f"Serving {SERVED_NAME} at {engine.url} (log: {engine.log})", flush=True)
        status = engine.process.wait()
        sys.exit(f"{engine.name} exited with status {status}:\n{engine.log_tail()}")


if __name__ == "__main__":
    main()
