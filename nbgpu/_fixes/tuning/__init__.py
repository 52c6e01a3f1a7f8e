"""The search for a loader's best worker settings."""
