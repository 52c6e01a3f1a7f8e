"""`nbgpu.map_gpus`: a function of each item, one on each card at a time."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, overload

from nbgpu._errors import NbgpuError
from nbgpu._jobs.schedule import Schedule
from nbgpu._machine import cards
from nbgpu._marks import IGNORED, marked
from nbgpu._one_off import say, standalone
from nbgpu._units import plural

Key = TypeVar("Key")
Item = TypeVar("Item")
Result = TypeVar("Result")


@overload
def map_gpus(  # type: ignore[overload-overlap]
    function: Callable[[Item], Result], items: Mapping[Key, Item]
) -> dict[Key, Result]: ...
@overload
def map_gpus(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]: ...
@marked(IGNORED)
def map_gpus(function: Callable[[Any], Any], items: Iterable[Any]) -> Any:
    """Calls `function(item)` for each item, one on each card at a time, or else on the CPU.

    Each job has a process of its own, where its card is `cuda`, and copies of what it uses. If one
    fails the others go on, and an `NbgpuError` at the end gives its traceback. After that, or an
    interrupt, `nbgpu.map_gpus.finished` has the finished results, by position or key.

    Args:
        function: Any function of one item. It may use a notebook's variables and classes.
        items: Folds, seeds or settings: any iterable, or a dict from names to items.

    Returns:
        The results in order, with their tensors on the CPU: a list, or for a dict a dict.
    """
    if not callable(function):
        raise NbgpuError("The first argument cannot be called. Write map_gpus(function, items).")
    if not isinstance(items, Iterable):
        raise NbgpuError(f"items is {items!r}. Pass a list or a range, such as range(5).")
    keyed = dict(items if isinstance(items, Mapping) else enumerate(items))
    results = _run(function, keyed) if keyed else {}
    return results if isinstance(items, Mapping) else list(results.values())


vars(map_gpus)["finished"] = {}


def _run(function: Callable[[Any], Any], items: dict[Any, Any]) -> dict[Any, Any]:
    schedule = Schedule(function, items)
    try:
        with standalone():
            cards.make_room()
            schedule.run()
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) or schedule.results:
            say(f"The jobs were stopped. {_keep(schedule, items)}")
        raise
    if schedule.failures:
        raise NbgpuError(f"{_about_failures(schedule, items)}\n\n{_keep(schedule, items)}")
    return {key: schedule.results[key] for key in items}


def _about_failures(schedule: Schedule, items: dict[Any, Any]) -> str:
    """Each cause once, under the jobs that it ended."""
    causes: dict[str, list[str]] = {}
    for key in filter(schedule.failures.__contains__, items):
        causes.setdefault(schedule.failures[key], []).append(repr(key))
    parts = [f"{len(schedule.failures)} of {plural(len(items), 'job')} failed."]
    parts += [
        f"Job{'s' * (len(keys) > 1)} {', '.join(keys)}:\n{why}" for why, keys in causes.items()
    ]
    return "\n\n".join(parts)


def _keep(schedule: Schedule, items: dict[Any, Any]) -> str:
    """Puts the finished results where the user can reach them, and says how."""
    finished = {key: schedule.results[key] for key in items if key in schedule.results}
    vars(map_gpus)["finished"] = finished
    if not finished:
        return "No job finished."
    return (
        f"{plural(len(finished), 'job')} finished. For a dict from job to result, run:\n"
        "    import nbgpu; finished = nbgpu.map_gpus.finished"
    )
