"""Reads the user's source, finds where a fix belongs in it, and writes the fix there."""
