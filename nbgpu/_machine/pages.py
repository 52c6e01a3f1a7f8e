"""Making large new memory quick to fill."""

import ctypes
import mmap

import torch

_HUGE_PAGE = 2**21


def in_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """Asks Linux for huge pages, as NumPy does: small ones take several times as long to fill."""
    advice = getattr(mmap, "MADV_HUGEPAGE", None)
    if advice and tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE:
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        start, size = tensor.data_ptr() + skipped, tensor.nbytes - skipped
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)
    return tensor
