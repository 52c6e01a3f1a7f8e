"""How the fixes treat clips: they keep the recordings, so that every clip is still a fresh one."""

from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import Subset

from nbgpu._errors import NbgpuError
from nbgpu._feed.cache.options import Options
from nbgpu._sources.source import Source
from nbgpu._sources.torch_source import unwrap
from nbgpu.audio._cached import CachedRecordings
from nbgpu.audio._resident import ClipPlan

if TYPE_CHECKING:
    from nbgpu.audio._clips import Clips


class ClipAdapter:
    """For `Clips`, or any `Subset` of them."""

    def __init__(self, dataset: Any) -> None:
        self._clips: Clips
        self._clips, self._rows = unwrap(dataset)

    def plan(self, source: Source, device: torch.device) -> ClipPlan | None:
        clips = self._clips
        if not clips._is_plain:
            return None
        if self._rows is not None:
            clips = clips._with(_windows=clips._windows.select(self._rows))
        return ClipPlan(source, device, clips)

    def cached(self, options: Options) -> Any:
        if options.gpu != 0:
            raise NbgpuError(
                "Clips are cached in RAM and on disk. Leave gpu= out, or put the recordings on "
                "the GPU with nbgpu.preload(clips)."
            )
        clips = self._clips
        if not (clips._cache and clips._cache.tiers.options == options):
            clips = clips._with(_cache=CachedRecordings(clips._recordings, clips._dtype, options))
        return clips if self._rows is None else Subset(clips, self._rows.tolist())
