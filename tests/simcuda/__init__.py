"""Two simulated CUDA cards under the real torch. docs/gpu-testing.md says what they prove.

    pytest -p tests.simcuda.plugin tests/gpu
    python -m tests.simcuda script.py

torch's own allocators, streams, events, generators and checks run on a stand-in for CUDA's
libraries, and the CPU's kernels supply the values.
"""

from tests.simcuda.card import Counts, counts, install, is_installed, settings

__all__ = ["Counts", "counts", "install", "is_installed", "settings"]
