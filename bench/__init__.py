"""Measures the proxy's cost, and looks for leaks. See `./scripts/bench --help` and `python -m bench.soak --help`."""
