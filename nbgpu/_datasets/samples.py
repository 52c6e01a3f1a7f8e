"""Where the tutorials of release 0.1.0 import `nbgpu.samples` from."""

from nbgpu.samples import digits, photos, recordings

__all__ = ["digits", "photos", "recordings"]
