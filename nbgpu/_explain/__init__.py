"""Pure functions from a recording to findings."""

from nbgpu._explain.finding import Finding
from nbgpu._explain.verdict import explain

__all__ = ["Finding", "explain"]
