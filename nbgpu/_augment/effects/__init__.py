"""Blur, noise and erasing."""
