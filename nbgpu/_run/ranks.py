"""How ranks hand over their recordings: each keeps one file in a common folder up to date."""

import os
import shutil
import tempfile
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nbgpu._errors import NbgpuError
from nbgpu._explain import Finding
from nbgpu._record.ranks import merge
from nbgpu._record.recording import Recording
from nbgpu._run import files
from nbgpu._show.displays import Display

VARIABLE = "NBGPU_RANKS"  # how a watch tells the processes that it starts where its folder is


def read_all(folder: Path) -> list[Recording]:
    recordings = []
    for path in sorted(folder.glob("rank-*.json")):
        with suppress(NbgpuError):  # the last rank to finish removes them
            recordings.append(files.read(path)[0])
    return recordings


class RankFile(Display):
    """Written all along, so that a rank that is killed leaves its last second or so."""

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
        files.write(self._path, files.to_json(recording, [], indent=None))

    def finish(self, recording: Recording, findings: list[Finding]) -> None:
        self.update(recording, findings)


class RankFolder:
    """The watch's end. The folder exists only once a rank has written to it."""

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
