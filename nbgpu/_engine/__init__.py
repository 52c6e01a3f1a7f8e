"""Runs an epoch of any loader under any fixes."""
