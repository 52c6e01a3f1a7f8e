"""Why the random steps are not batched, and the words in which the user hears of it."""

from nbgpu._errors import NbgpuError


class NotBatched(Exception):
    """Says why the random steps have to run for each item, in a clause."""


def remark(why: object, *, steps: str = "The random steps still") -> str:
    return f"{steps} run for each item, on the CPU: {why}."


def refusal(why: object) -> NbgpuError:
    """For a user who has passed `batch_augment=True`."""
    return NbgpuError(
        f"The random steps cannot run on whole batches: {why}. Leave out batch_augment=True to "
        "run them for each item."
    )
