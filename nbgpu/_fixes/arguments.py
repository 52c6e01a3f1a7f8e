"""What the fixes' arguments have in common."""

from typing import Any, Protocol, TypeVar

from torch.utils.data import DataLoader

from nbgpu._errors import NbgpuError


class Group(Protocol):
    """Loaders for training and validation that come as one object."""

    loaders: list[Any]


# A fix gives back the kind of thing that it was given.
AnyLoader = TypeVar("AnyLoader", bound=DataLoader[Any] | Group)
Batches = TypeVar("Batches")


def check_batch_transform(transform: object) -> None:
    if transform is not None and not callable(transform):
        raise NbgpuError(
            f"batch_transform is a {type(transform).__name__}. Pass one function from a batch to "
            "a batch; Compose or Sequential joins several."
        )


def check_batch_augment(choice: object) -> None:
    if not isinstance(choice, bool | None):
        raise NbgpuError(
            f"batch_augment={choice!r} is not a choice. Pass True, False, or None to let nbgpu "
            "decide. For a function of your own, use batch_transform=."
        )
