"""The verdict on one case."""

import contextlib
import io
import traceback
import warnings
from dataclasses import replace
from typing import NamedTuple

from nbgpu import NbgpuError
from tests.differential import oracle, world
from tests.differential.cases import Case


class Verdict(NamedTuple):
    case: Case
    kind: str  # "same", "refused" or "wrong"
    reason: str = ""
    trace: str = ""
    paths: frozenset = frozenset()

    def __str__(self):
        return (
            f"{self.case.number} {self.kind}: {' '.join(self.reason.split())[:200]} | {self.case}"
        )


def judge(case, fix=world.real_fix):
    """An error from the plain loader is the generator's fault, and is raised."""
    verdict = _compare(case, fix)
    is_suspect = verdict.kind == "refused" and case.harmless and not case.is_planted
    if is_suspect and _compare(replace(case, harmless=""), fix).kind != "refused":
        return Verdict(case, "wrong", f"refused for a harmless {case.harmless}: {verdict.reason}")
    return verdict


def _compare(case, fix):
    with _silence():
        try:
            fixed = world.run(case, fix)
        except NbgpuError as refusal:
            return Verdict(case, "refused", str(refusal), traceback.format_exc())
        except Exception as error:
            failure = Verdict(case, "wrong", f"raised {error!r}", traceback.format_exc())
            fixed = None
        plain = world.run(case)
        if fixed is None:
            return failure
        reason = oracle.difference(case, plain, fixed)
    if fixed.altered and not reason:
        reason = f"fixing altered {', '.join(fixed.altered)}"
    return Verdict(case, "wrong" if reason else "same", reason or "", paths=frozenset(fixed.paths))


@contextlib.contextmanager
def _silence():
    """A warning excuses nothing, so none is looked at."""
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        yield
