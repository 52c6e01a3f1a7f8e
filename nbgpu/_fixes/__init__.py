"""The public fixes. Each sets a part of a loader's `Feed`, and names no framework."""
