"""Cached items: records in RAM and on disk, and rows on the GPU."""
