"""Which runs a `%gpu` command means."""

from IPython.core.error import UsageError

from nbgpu._run import Run, runs

# What a run did. Each completes the sentence "it ...".
_TRAINED, _FAILED, _EVALUATED, _PEEKED = "trained", "failed", "did not train", "had under two steps"
# The runs that may be compared, in order of preference. One that failed late still trained.
_ALIKE = ({_TRAINED}, {_TRAINED, _FAILED}, {_EVALUATED})


def find(name: str) -> Run:
    """The latest run, or the latest of that name."""
    if not runs:
        raise UsageError("Nothing has been watched yet. Put %%gpu on a training cell's first line.")
    for run in reversed(runs):
        if not name or run.name == name:
            return run
    names = ", ".join(sorted({repr(run.name) for run in runs if run.name})) or "none"
    raise UsageError(f"No run is named {name!r}. Named runs: {names}. Name one with %%gpu name.")


def to_fix(name: str) -> Run:
    """The named run; or the latest, passing over those with neither training nor a fix."""
    wanted = [run for run in runs if _kind(run) == _TRAINED or _has_fix(run)]
    return wanted[-1] if wanted and not name else find(name)


def to_compare(words: list[str]) -> list[Run]:
    """The named runs. One is compared with the latest like it, and none means the last two."""
    chosen = [find(name) for name in _names_in(words)]
    if len(chosen) > 1:
        return chosen
    for kinds in _ALIKE:
        alike = [run for run in runs if _kind(run) in kinds]
        if len(alike) > 1 and all(run in alike for run in chosen):
            other = next(run for run in reversed(alike) if run not in chosen)
            return sorted([*chosen, other], key=runs.index) if chosen else alike[-2:]
    raise UsageError(
        "Comparing takes two runs of the same work. Watch the training cell before a change and "
        "after it, or name the runs: %gpu compare before after"
    )


def passed_over(compared: list[Run]) -> str | None:
    """Says that later runs were left out, and why."""
    later = runs[max(map(runs.index, compared)) + 1 :]
    reasons = dict.fromkeys(f"{run.name or 'a later run'}, which {_kind(run)}" for run in later)
    return f"Left out: {'; '.join(reasons)}." if reasons else None


def _kind(run: Run) -> str:
    recording = run._read()
    if run.steps < 2:
        return _PEEKED
    if recording.saw_backward is False:
        return _EVALUATED
    return _FAILED if recording.outcome in ("failed", "died") else _TRAINED


def _has_fix(run: Run) -> bool:
    return any(finding.fix or finding.cause == "out_of_memory" for finding in run.findings)


def _names_in(words: list[str]) -> list[str]:
    """Joins words into the names of runs, so that those with spaces need no quotes."""
    known, names = {run.name for run in runs}, []
    while words:
        longest = range(len(words), 0, -1)
        count = next((n for n in longest if " ".join(words[:n]) in known), len(words))
        names.append(" ".join(words[:count]))
        words = words[count:]
    return names
