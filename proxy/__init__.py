"""Runs the proxy: its HTTP routes, command line, settings and logs, and the lifecycle of a request."""

import multiprocessing
import os

# An engine's container may set this variable for the engine's own metrics, and prometheus_client reads it on import.
# So the main process drops it first. In a worker it is kept, because there our supervisor has set it.
if multiprocessing.current_process().name == "MainProcess":
    os.environ.pop("PROMETHEUS_MULTIPROC_DIR", None)
