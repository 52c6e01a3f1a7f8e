"""Several processes' recordings as one. Each rank records alone, adding no collective."""

import os
from dataclasses import replace

import torch

from nbgpu._record.recording import Recording


def own_rank() -> tuple[int | None, int]:
    """This process's rank, if it is one of several, and their number."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    else:
        try:
            rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        except (KeyError, ValueError):
            return None, 1
    return (rank, world_size) if world_size > 1 else (None, 1)


def merge(recordings: list[Recording], *, final: bool) -> Recording:
    """Steps and samples add up over ranks. In the `final` merge, one still running has died."""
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
