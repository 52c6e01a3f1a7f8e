"""Fits each kind of loader and dataset to the engine."""
