"""Filling a GPU that small steps leave idle: larger batches, or several models at once."""
