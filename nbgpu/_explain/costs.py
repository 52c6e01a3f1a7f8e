"""Divides a run's time among the things that the rules look for."""

from dataclasses import replace
from functools import cached_property

from nbgpu._explain import thresholds
from nbgpu._explain.feed_costs import FeedCosts as FeedCosts
from nbgpu._explain.idle import Losses, divide_idle_time, steady_seconds
from nbgpu._record.lines import stages
from nbgpu._record.recording import OUTSIDE, Recording, Site, seconds_in, total_seconds


class Costs:
    """A run's time, divided among its loaders and its loop. Figures are in seconds."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.seconds = max(1e-9, recording.seconds - recording.one_off_seconds)
        self.gpu_idle = self.seconds * (1 - (recording.gpu_utilization or 0))
        # What ran before the first batch is set-up, not the loop.
        looping = (site for site in recording.sites if site.loader is not None)
        elsewhere = (*stages.FETCH_STAGES, stages.STARTUP)
        self.loop_sites = [site for site in looping if site.stage not in elsewhere]
        groups: dict[object, list[int]] = {}
        for index, note in enumerate(recording.loaders):
            key = (note.binding.name, note.binding.function) if note.binding else index
            groups.setdefault(key, []).append(index)
        self.feeds = [FeedCosts(recording, indexes, Losses()) for indexes in groups.values()]
        self.making_sites = [site for site in self.loop_sites if site.stage == stages.BATCHING]
        self._teardown_sites = [site for feed in self.feeds for site in feed.teardown_sites]
        self.losses, self.making = self._divide_hosts_work()
        for feed in self.feeds:
            feed.losses = self.losses
        self.data = sum(feed.seconds for feed in self.feeds) + self.making

    def share(self, seconds: float) -> float:
        return min(1.0, max(0.0, seconds / self.seconds))

    def weight(self, seconds: float) -> float:
        """A cost's share of the loop's time, so that set-up such as imports dilutes it less."""
        looping = sum(feed.tally.fetch + feed.tally.step for feed in self.feeds)
        whole = self.seconds - self.recording.setup_seconds
        busy = min(whole, self.seconds - self.gpu_idle)  # a GPU works on after the host's pass
        return seconds / max(looping, busy, whole / 5, 1e-9)

    def matters(self, seconds: float, threshold: float = thresholds.MATTERS) -> bool:
        """Whether a cost is worth reporting: it is large, or the largest beside an idle GPU."""
        if self.weight(seconds) >= threshold:
            return True
        if self.recording.gpu_utilization is None:
            return False
        lost = self.losses
        parts = (
            self.data + lost.transfer,
            lost.other_programs,
            lost.anomaly_detection,
            lost.overhead + lost.between_passes,
            lost.host_sync,
            lost.small_steps,
        )
        is_idle = sum(parts) > (1 - thresholds.BUSY_GPU) * steady_seconds(self.recording)
        return is_idle and seconds >= max(parts)

    @cached_property
    def overhead_sites(self) -> list[Site]:
        kinds = set(stages.OVERHEAD_STAGES)
        if not self.recording.on_cuda:
            kinds.add(stages.SYNC)  # with no queue to wait for, `.item()` is plain host work
        sites = [s for s in self.loop_sites if s.stage in kinds and s not in self._teardown_sites]
        if self.recording.gpu_utilization is None and not seconds_in(self.loop_sites, stages.MODEL):
            # No model was recognised, so the host's work within a pass is the step itself.
            return [site for site in sites if site.stage != stages.HOST or site.phase == OUTSIDE]
        return sites

    def _divide_hosts_work(self) -> tuple[Losses, float]:
        """What the host's work outside the fetches costs, and apart from it making batches."""
        making = total_seconds(self.making_sites)
        if (utilization := self.recording.gpu_utilization) is None:
            # Without utilization, blocking on a busy GPU cannot be told from stalling it.
            anomalies = seconds_in(self.loop_sites, stages.ANOMALY)
            overhead = total_seconds(self.overhead_sites)
            # No sample holds the time in which the loop waited for a core.
            on_a_core = sum(site.cpu for site in self.recording.sites if not site.in_worker)
            making_cpu = sum(site.cpu for site in self.making_sites)
            making += (self.recording.run_queue_seconds or 0) * making_cpu / (on_a_core or 1)
            return Losses(anomaly_detection=anomalies, overhead=overhead), making
        sites = [
            replace(site, stage=stages.HOST) if site.stage == stages.BATCHING else site
            for site in self.loop_sites
        ]
        lost = divide_idle_time(self.recording, sites, utilization)
        each = lost.overhead / (seconds_in(sites, *stages.OVERHEAD_STAGES) or 1)
        elsewhere = making + total_seconds(self._teardown_sites)
        return replace(lost, overhead=lost.overhead - each * elsewhere), each * making
