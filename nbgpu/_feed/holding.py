"""A store's lifetime: shared by its views, kept true to its source, and released at once."""

import warnings
from typing import Any

import torch
from torch.utils.data import get_worker_info

from nbgpu._errors import NbgpuError, NbgpuWarning
from nbgpu._feed.plan import Plan, ensure_all_fit
from nbgpu._feed.storage import Store
from nbgpu._one_off import state as one_off_state
from nbgpu._sources.probe import Probe
from nbgpu._sources.settings import Change, Settings
from nbgpu._sources.source import Source


class Holding:
    """`device` is where batches go, which for a store on the host may be somewhere else."""

    _settings: Settings

    def __init__(self, store: Store, device: torch.device) -> None:
        self._store: Store | None = store
        self.device, self.length = device, len(store)
        self.probe: Probe | None = None
        self.freeze = self._is_random = False
        self.version = 0  # changes whenever the store does

    @classmethod
    def filled(cls, plan: Plan) -> "Holding":
        holding = cls(plan.fill(), plan.device)
        holding._follow(plan)
        return holding

    @classmethod
    def of(cls, source: Source, device: torch.device, *, freeze: bool) -> "Holding":
        plan = Plan.of(source, device, freeze=freeze)
        ensure_all_fit([plan])
        return cls.filled(plan)

    @property
    def store(self) -> Store:
        if self._store is None:
            raise NbgpuError("This data was released. Run the line that loaded it again.")
        return self._store

    def serves(self, device: torch.device, freeze: bool) -> bool:
        """Whether preloading again, with these options, would only make a copy of this."""
        return (
            self._store is not None and device == self.device and not (freeze and self._is_random)
        )

    def release(self) -> None:
        self._store = self.probe = None
        vars(self).pop("_settings", None)
        self.version += 1
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def refresh(self) -> None:
        """Reads the source again if the user has changed what it gives."""
        probe = self.probe
        # While a dataset that wraps this one is probed, pipelines are changed on purpose.
        if probe is None or get_worker_info() or one_off_state.active:
            return
        if not (change := self._settings.change()):
            return
        if not self._is_outdated(probe, change):
            self._settings = Settings(probe.parts)
            return
        message = f"{change.name} has changed since preloading, so the data is read again."
        warnings.warn(message, NbgpuWarning, stacklevel=4)
        plan = Plan.of(probe.source, self.device, freeze=self.freeze)
        self.release()
        ensure_all_fit([plan])
        self._store = plan.fill()
        self.length = len(self._store)
        self._follow(plan)

    def __getstate__(self) -> dict[str, Any]:
        """A copy shares the store, and no longer follows the source."""
        return {**vars(self), "probe": None, "_settings": None}

    def _is_outdated(self, probe: Probe, change: Change) -> bool:
        with probe.quietly():
            try:
                length = len(probe.source)
                probe.source.read(0)
            except Exception:
                if change.is_removal:  # the user has freed the original's memory
                    return False
                raise
            if change.is_replacement or length != self.length:
                return True
            return not (self.freeze or all(probe.agrees(i, self.store.item) for i in probe.sample))

    def _follow(self, plan: Plan) -> None:
        self.probe, self.freeze = plan.probe, plan.freeze
        self._is_random = plan.is_random
        self._settings = Settings(plan.probe.parts)
