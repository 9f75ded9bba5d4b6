"""Everything that differs between engines: request dialects, their streams, and probing."""
