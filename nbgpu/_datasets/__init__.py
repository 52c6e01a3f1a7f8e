"""Named datasets, folders and tables, read once and kept on the device."""

from nbgpu._datasets.loading import load

__all__ = ["load"]
