"""Tone curves, filters, noise and erasing."""
