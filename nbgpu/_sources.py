"""Keeps importable the paths under which release 0.1.0 stored things."""

import nbgpu._feed  # noqa: F401  # which registers these too
