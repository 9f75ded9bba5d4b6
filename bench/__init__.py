"""The benchmark and the soak. See `./scripts/bench --help`."""
