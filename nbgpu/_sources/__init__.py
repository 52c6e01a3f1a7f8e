"""One protocol for a source of data, and an adapter for each kind."""
