"""Where a watched script's result goes, whether it runs alone or as one rank of many."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from filelock import FileLock, Timeout

from nbgpu._errors import NbgpuError
from nbgpu._record.ranks import merge, own_rank
from nbgpu._run import Run
from nbgpu._run.ranks import RankFile, read_all
from nbgpu._show.displays import Display, print_above_bars


class Job:
    """No rank waits for another: each merges what is there, and the last one's merge is whole."""

    def __init__(self, save: Path | None) -> None:
        self._save = save
        self._rank, self._world_size = own_rank()
        self._file = RankFile.for_outer_watch()  # a notebook cell, which gives the verdict itself
        self._speaks = self._file is None
        if self._file is None and self._rank is not None:
            # Beside the result, the folder is shared by every machine that shares that.
            launcher = Path(tempfile.gettempdir(), f"nbgpu-ranks-{os.getppid()}")
            self._file = RankFile(save.with_name(f"{save.name}.ranks") if save else launcher)
            (self._file.folder / "reported").unlink(missing_ok=True)

    def display(self) -> Display | bool:
        return self._file or True

    def finish(self, run: Run) -> None:
        """What goes wrong here is said, but the exit code stays the script's."""
        try:
            if self._file and self._rank is not None:
                with FileLock(self._file.folder / "lock", timeout=20):
                    self._finish_rank(self._file.folder, run._read().outcome)
            elif self._save:
                run.save(self._save)
        except (NbgpuError, OSError, Timeout) as error:
            print(f"nbgpu: {error}", file=sys.stderr)

    def _finish_rank(self, folder: Path, outcome: str) -> None:
        recordings = [each for each in read_all(folder) if each.world_size == self._world_size]
        if not recordings:
            return  # another rank saw every rank finish, and has reported
        ended = sum(each.outcome != "running" for each in recordings)
        merged = Run._of(merge(recordings, final=True))
        if self._save:
            merged.save(self._save)
        if not self._speaks:
            return
        # After a failure the launcher ends the rest, and some may never get this far.
        over = ended == self._world_size or outcome != "finished"
        if over and not (folder / "reported").exists():
            (folder / "reported").touch()
            print_above_bars(repr(merged))
        if ended == self._world_size:
            shutil.rmtree(folder, ignore_errors=True)
