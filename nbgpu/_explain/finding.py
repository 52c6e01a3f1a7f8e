"""What the rules conclude."""

from dataclasses import dataclass, field

from nbgpu._user_code.edits import Edit as Edit  # pickled runs name this module


@dataclass(frozen=True)
class Finding:
    """One cause of a run's time. docs/verdicts.md has an entry for each."""

    cause: str
    share: float
    """Of the run's time, from 0 to 1."""
    message: str = ""
    """The cause, in a sentence."""
    evidence: str = ""
    file: str | None = None
    """The user's own line that holds the time: a path, or `cell 4`."""
    line: int | None = None
    source: str | None = None
    fix: str | None = None
    """Code that runs as written."""
    advice: str | None = None
    """The fix in words, with what it needs and whether it changes training."""
    speedup: float | None = None
    """This run's time over the same run's with `fix` applied, one-off loading aside."""
    _edits: list[Edit] = field(default_factory=list, repr=False)
