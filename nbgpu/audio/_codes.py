"""Decoded audio in 16 bits a sample.

Each recording is scaled by a power of two. So 16-bit files come back bit for bit, quiet ones keep
their detail, and the peaks above 1 that lossy formats decode to are not clipped.
"""

import math

import numpy as np
import torch

from nbgpu._errors import NbgpuError

_LEAST_EXPONENT = -100  # silence; float32 could not hold the inverse of much less


def encode(samples: torch.Tensor, dtype: torch.dtype, path: str) -> tuple[torch.Tensor, int]:
    """Codes, and the exponent for which `codes * 2**exponent` is the samples."""
    if dtype == samples.dtype:
        return samples, 0
    values = samples.numpy()
    step = max(float(values.max()) / 32767, float(values.min()) / -32768)
    if not math.isfinite(step):
        raise NbgpuError(f"{path} holds samples that are not finite. Repair it, or leave it out.")
    exponent = math.ceil(math.log2(max(step, 2.0**_LEAST_EXPONENT)))
    return torch.from_numpy(np.rint(values * 2.0**-exponent).astype(np.int16)), exponent
