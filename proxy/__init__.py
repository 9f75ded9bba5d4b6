"""HTTP, the command line, settings, logs, and the lifecycle of a request."""

import multiprocessing
import os

# An engine's container may set this for itself. prometheus_client reads it on import, and only a worker's is ours.
if multiprocessing.current_process().name == "MainProcess":
    os.environ.pop("PROMETHEUS_MULTIPROC_DIR", None)
