"""How ranks hand over their recordings, in a file each, and how those are merged into one."""

import os
import shutil
import tempfile
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nbgpu._errors import NbgpuError
from nbgpu._explain import Finding
from nbgpu._record.recording import Recording
from nbgpu._run import saving
from nbgpu._show.displays import Display

VARIABLE = "NBGPU_RANKS"  # how a watch tells the processes that it starts where its folder is


def read_all(folder: Path) -> list[Recording]:
    recordings = []
    for path in sorted(folder.glob("rank-*.json")):
        with suppress(NbgpuError):  # the last rank to finish removes them
            recordings.append(saving.read(path)[0])
    return recordings


class RankFile(Display):
    """Writes a rank's recording all along, so that one that is killed leaves its last second."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path: Path | None = None

    @classmethod
    def for_outer_watch(cls) -> "RankFile | None":
        return cls(Path(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    def update(self, recording: Recording, findings: list[Finding]) -> None:
        if self._path is None:
            name = f"pid{os.getpid()}" if recording.rank is None else recording.rank
            self._path = self.folder / f"rank-{name}.json"
        saving.write(self._path, saving.to_json(recording, [], indent=None))


class RankFolder:
    """The folder in which a watch finds its ranks' files. It exists once one has written."""

    def __init__(self) -> None:
        self._path: Path | None = None

    def open(self) -> None:
        if VARIABLE not in os.environ:  # or it belongs to an outer watch
            self._path = Path(tempfile.gettempdir(), f"nbgpu-ranks-{uuid.uuid4().hex}")
            os.environ[VARIABLE] = str(self._path)

    def adopt(self, own: Recording) -> Recording:
        """The ranks' merged recording in place of the watch's own, if they did the training."""
        if self._path is None or not self._path.exists():
            return own
        recordings = [each for each in read_all(self._path) if each.loaders]
        if sum(each.training.batches for each in recordings) <= own.training.batches:
            return own
        merged = merge(recordings, final=own.outcome != "running")
        outcome = merged.outcome if own.outcome == "finished" else own.outcome
        return replace(merged, name=own.name, outcome=outcome)

    def close(self) -> None:
        if self._path:
            os.environ.pop(VARIABLE, None)
            shutil.rmtree(self._path, ignore_errors=True)


def merge(recordings: list[Recording], *, final: bool) -> Recording:
    """Several ranks' recordings as one. In the `final` merge, one still running has died."""
    if final:
        recordings = [
            replace(r, outcome="died") if r.outcome == "running" else r for r in recordings
        ]
    if len(recordings) == 1 and recordings[0].world_size == 1:
        return recordings[0]
    # Processes that are not one job, such as a fold on each GPU, are numbered as they come.
    ranks = [r if r.rank is not None else replace(r, rank=i) for i, r in enumerate(recordings)]
    ranks.sort(key=lambda each: each.rank or 0)
    longest = max(ranks, key=lambda each: each.seconds)
    cards = {gpu.uuid: gpu for gpu in longest.gpus}
    cards |= {gpu.uuid: gpu for rank in ranks for gpu in rank.gpus if gpu.used}
    return replace(
        longest,
        outcome=next((r.outcome for r in ranks if r.outcome != "finished"), "finished"),
        rank=None,
        on_cuda=any(rank.on_cuda for rank in ranks),
        gpus=list(cards.values()),
        loaders=[loader for rank in ranks for loader in rank.loaders],
        spans=[],
        sites=[],
        ranks=ranks,
    )
