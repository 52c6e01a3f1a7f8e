"""The rules around every download."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from tarfile import TarError

from nbgpu._errors import NbgpuError
from nbgpu._machine import host

STALL_SECONDS = 30
_WITHOUT_NETWORK = (
    "On Kaggle, turn on Internet in the notebook's settings, or attach the dataset with "
    "Add Input and load its folder in /kaggle/input. nbgpu.load('digits') needs no network."
)


@contextmanager
def downloading(name: str) -> Iterator[None]:
    """Refuses while offline, gives up on a stalled server, and says what to do on a failure."""
    if host.offline():
        raise NbgpuError(
            f"{name} is not on this machine, and NBGPU_OFFLINE forbids downloads. "
            f"Unset it, or pass the path of a copy. {_WITHOUT_NETWORK}"
        )
    patience = socket.getdefaulttimeout()
    socket.setdefaulttimeout(patience or STALL_SECONDS)  # torchvision would wait for ever
    try:
        yield
    except (OSError, RuntimeError, HTTPException, EOFError, TarError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise NbgpuError(
            f"{name} could not be downloaded ({reason}). Its server may be down: try again later, "
            "or pass the path of a copy. Or this machine may have no internet. " + _WITHOUT_NETWORK
        ) from error
    finally:
        socket.setdefaulttimeout(patience)
