"""Divides the time that one variable's loaders cost among its causes."""

from collections import defaultdict
from functools import cached_property

from nbgpu._explain import thresholds
from nbgpu._explain.idle import Losses
from nbgpu._explain.known_mistakes import stops_workers
from nbgpu._record.lines import stages
from nbgpu._record.recording import Recording, Site, Tally, seconds_in, total_seconds


class FeedCosts:
    """What one variable's loaders cost: a fastai pair, or those that each fold builds anew."""

    def __init__(self, recording: Recording, indexes: list[int], losses: Losses) -> None:
        self.recording, self.losses = recording, losses
        self.indexes = indexes  # in the recording's loaders
        self.notes = [recording.loaders[index] for index in indexes]
        self.sites = [site for site in recording.sites if site.loader in indexes]
        self.tally = sum((note.training + note.validation for note in self.notes), Tally())
        self.main = max(self.notes, key=lambda n: n.training.batches or n.validation.batches / 1e6)
        self.fetch_sites = [site for site in self.sites if site.stage in stages.FETCH_STAGES]
        idle = (stages.WORKER_WAIT, stages.WORKER_START)
        self.working_sites = [site for site in self.fetch_sites if site.stage not in idle]
        self.worker_sites = [site for site in self.fetch_sites if site.in_worker]
        self.worker_cpu = sum(site.cpu for site in self.worker_sites)

    @property
    def seconds(self) -> float:
        return self.tally.wait + self.contention

    @cached_property
    def obstacles(self) -> dict[str, float]:
        """The seconds that are lost to how the loader is used, and not to its items."""
        main, tally = self.main, self.tally
        if self.is_restarted:
            starting = (stages.SAMPLER, stages.WORKER_START, stages.LOADER)
            return {"restarts": self.seconds if main.workers else self._part_of_wait(*starting)}
        sampling = self._part_of_wait(stages.SAMPLER)
        is_users = any(site.line for site in self.fetch_sites if site.stage == stages.SAMPLER)
        if not is_users and sampling < thresholds.CHEAP_INDEX * tally.samples:
            sampling = 0.0
        return {"sampler": sampling, "affinity": self._lost_to_affinity(self.seconds - sampling)}

    @property
    def fixable(self) -> float:
        """The seconds that a fix could save; none where an obstacle should be removed first."""
        hindered = sum(self.obstacles.values())
        lasting = hindered - self.obstacles.get("affinity", 0.0)  # kept items need no workers
        return max(0.0, self.seconds - hindered) if lasting < self.seconds / 2 else 0.0

    @property
    def is_restarted(self) -> bool:
        """Whether each pass is left after one batch of many, as with `next(iter(loader))`."""
        tally, main = self.main.training, self.main
        is_one_each = tally.batches < thresholds.ONE_BATCH * tally.passes
        is_often = tally.passes >= thresholds.MIN_RESTARTS
        return is_often and is_one_each and main.left_passes > tally.passes / 2

    @cached_property
    def teardown_sites(self) -> list[Site]:
        """Where restarted passes stop their workers and free their indices, outside any fetch."""
        if not self.is_restarted:
            return []
        start = self.main.started_at
        return [
            site
            for site in self.recording.sites
            if stops_workers(site)
            or (
                start
                and (site.stage, site.file, site.line) == (stages.HOST, start.file, start.line)
            )
        ]

    @property
    def teardown(self) -> float:
        return total_seconds(self.teardown_sites)

    def _part_of_wait(self, *wanted: str) -> float:
        """The wait that is due to these stages of the training process's own work."""
        own = [site for site in self.fetch_sites if not site.in_worker]
        part = seconds_in(own, *wanted) / (total_seconds(own) or 1)
        return min(part * self.tally.wait, max(0.0, self.tally.wait - self._for_workers))

    @property
    def _for_workers(self) -> float:
        """The wait that the workers' pace alone would cause."""
        worked = total_seconds(self.worker_sites)
        return worked / self.main.workers - self.tally.step if self.main.workers else 0.0

    def _lost_to_affinity(self, seconds: float) -> float:
        """The part of `seconds` that busy workers would save with a core each."""
        note, machine = self.main, self.recording.machine
        # The other ranks have their own cores, to which they may well be pinned on purpose.
        cores = min(note.workers, (machine.unpinned_cores or 0) // self.recording.world_size)
        if not note.worker_cores or note.worker_cores >= cores:
            return 0.0
        blocked = sum(site.blocked for site in self.worker_sites)  # for which they need no core
        receiving = sum(site.cpu for site in self.working_sites if not site.in_worker)
        is_limit = self.worker_cpu > max(blocked, receiving) and self.startup < seconds / 2
        return seconds * (1 - note.worker_cores / cores) if is_limit else 0.0

    @property
    def item_seconds(self) -> float:
        """What making one item takes, wherever it is made."""
        return seconds_in(self.fetch_sites, stages.ITEM) / max(1, self.tally.samples)

    @property
    def too_many_workers(self) -> bool:
        """Whether the workers crowd the cores. Those that mostly wait for I/O need none each."""
        crowded = self.main.workers > thresholds.WORKERS_PER_CORE * self.recording.machine.cores
        return crowded and sum(site.blocked for site in self.worker_sites) <= self.worker_cpu

    @cached_property
    def contention(self) -> float:
        """What the steps lost to workers that took their cores. No wait shows this cost."""
        if self.recording.on_cuda:
            all_workers = sum(site.cpu for site in self.recording.sites if site.in_worker)
            return self.losses.workers * self.worker_cpu / (all_workers or 1)
        threads = self.recording.torch_threads
        if not self.main.workers or self.main.workers + threads <= self.recording.machine.cores:
            return 0.0
        slowed = sum(
            note.training.step - note.training.batches * note.quick_step * thresholds.STEP_JITTER
            for note in self.notes
            if note.quick_step
        )
        slowed -= seconds_in(self.sites, *stages.OVERHEAD_STAGES)
        # While one of torch's threads is kept off its core, the others wait for it.
        return max(0.0, min(slowed, self.worker_cpu * min(threads, 2)))

    @cached_property
    def cold_steps(self) -> float:
        """What the steps lost, beyond `contention`, by each following a long fetch."""
        tally, quick = self.main.training, self.main.quick_step
        if not quick or self.recording.on_cuda:
            return 0.0
        coldness = min(1.0, self.seconds / max(1, tally.batches) / thresholds.LONG_FETCH)
        cold = coldness * min(thresholds.COLD_STEP, thresholds.COLD_SHARE * quick)
        warm = quick * thresholds.WARM_JITTER - cold
        other = self.contention + seconds_in(self.sites, *stages.OVERHEAD_STAGES)
        lost = tally.step - other - warm * tally.batches
        return max(0.0, min(lost, coldness * thresholds.COLDEST_STEP * tally.batches))

    @cached_property
    def startup(self) -> float:
        """The time in starting and stopping workers, without making each pass's first batch."""
        if not self.main.workers or not self.tally.fetch:
            return 0.0
        making = total_seconds(self.worker_sites) / max(1, self.tally.batches)
        sharing = max(1.0, self.main.workers / self.recording.machine.cores)
        later = (self.tally.fetch - self.tally.startup) / max(1, self.tally.batches)
        before_first = self.tally.startup - self.tally.passes * max(making * sharing, later)
        sampled = seconds_in(self.fetch_sites, stages.WORKER_START)
        return min(self.tally.wait, max(before_first, sampled))

    @cached_property
    def causes(self) -> dict[str, float]:
        """The fixable seconds, by cause."""
        lost: dict[str, float] = defaultdict(float)
        sampling = self.obstacles.get("sampler", 0.0)
        if self.main.workers:
            self._split_with_workers(lost, self.tally.wait - sampling)
        else:
            sites = [s for s in self.fetch_sites if not (sampling and s.stage == stages.SAMPLER)]
            self._spread(lost, sites, self.tally.wait - sampling)
        if any(self.obstacles.values()):
            scale = self.fixable / (sum(lost.values()) or 1)
            lost.update({cause: seconds * scale for cause, seconds in lost.items()})
        return lost

    def cause_of(self, site: Site) -> str:
        """The cause that a fetch site's time on the CPU counts towards."""
        if site.stage == stages.BATCH_COPY and self.recording.on_cuda:
            return "transfer"
        if site.stage == stages.ITEM:
            return "batch_assembly" if self._items_are_lookups else "item_compute"
        making = (stages.BATCH_TRANSFORM, stages.THREAD_WAIT)
        return "item_compute" if site.stage in making else "batch_assembly"

    @cached_property
    def _items_are_lookups(self) -> bool:
        items = [site for site in self.fetch_sites if site.stage == stages.ITEM]
        cpu = sum(site.cpu for site in items)
        in_libraries = sum(s.cpu for s in items if set(s.libraries) - {"torch", "numpy"})
        cheap = cpu / max(1, self.tally.samples) < thresholds.CHEAP_ITEM
        return cheap and in_libraries < cpu / 2 and self.main.kind != "iterable"

    def _split_with_workers(self, lost: dict[str, float], wait: float) -> None:
        own = [s for s in self.working_sites if not s.in_worker and s.stage != stages.SAMPLER]
        waited = max(0.0, wait - self.startup)
        worked = total_seconds(self.worker_sites)
        # A handover blocks until its worker lets go of the GIL. If the workers are the limit
        # anyway, that time would be spent waiting for the next batch.
        blocked = min(sum(site.blocked for site in own), max(0.0, waited - self._for_workers))
        own_seconds = min(waited, sum(site.cpu for site in own) + blocked)
        self._spread(lost, own, own_seconds)
        waited -= own_seconds
        if self.too_many_workers:
            # With a worker per core, items would still have taken this long.
            making = min(waited + self.contention, self.worker_cpu / self.recording.machine.cores)
            lost["oversubscribed"] = self.startup + waited + self.contention - making
        else:
            # Waiting longer than the workers worked is the price of passing batches on, up to
            # what that can cost; beyond it, the workers were kept off their cores.
            limit = self.tally.batches * thresholds.HANDOVER_BATCH
            limit += self.tally.samples * (self.main.sample_bytes or 0) / thresholds.HANDOVER_RATE
            passing = min(max(0.0, waited - worked), limit)
            making = waited + self.contention - passing
            lost["worker_startup"] = self.startup
            lost["batch_assembly"] += passing
        self._spread(lost, self.worker_sites, making)

    def _spread(self, lost: dict[str, float], sites: list[Site], seconds: float) -> None:
        sampled = total_seconds(sites)
        if not sampled:  # no line sampling here, so the likeliest cause stands for all
            cheap = self.tally.fetch / max(1, self.tally.samples) < thresholds.CHEAP_ITEM
            lost["batch_assembly" if cheap else "item_compute"] += seconds
            return
        for site in sites:
            blocked_on = "item_io" if site.stage == stages.ITEM else self.cause_of(site)
            lost[self.cause_of(site)] += seconds * site.cpu / sampled
            lost[blocked_on] += seconds * site.blocked / sampled
