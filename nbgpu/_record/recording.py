"""A recording: plain data, which is all that the verdict, the chart and a saved run rest on.

Times are seconds, sizes are bytes, and what was not measured is None or absent.
"""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field, fields

# Pickled runs look for Gpu, Binding and Excerpt here.
from nbgpu._machine.gpus import Gpu as Gpu
from nbgpu._record.out_of_memory import OutOfMemory
from nbgpu._record.padding import Padding
from nbgpu._record.progress import Progress
from nbgpu._record.steps import StepNote
from nbgpu._record.trend import Pace
from nbgpu._record.tried import Tried
from nbgpu._user_code.bindings import Binding as Binding
from nbgpu._user_code.source import Excerpt as Excerpt

# The kind of a note that stands for the steps which no loader fed. Its `training.batches` are
# those steps, and `training.step` is all of their time. It has no samples, fetches or wait.
LOADERLESS = "none"

# A site's phase: before training began, in a step of a pass, or later and outside any step.
SETUP, IN_TRAINING, IN_VALIDATION, OUTSIDE = "setup", "training", "validation", "outside"
AMID_STEPS = "amid steps"  # an evaluation with no loader, which is timed as part of a training step


@dataclass
class Machine:
    """The host, as it was when the run began."""

    cores: int
    ram_total: int
    ram_free: int
    shm_total: int | None = None
    torch_version: str = ""
    host: str | None = None  # "Kaggle" or "Colab"
    gpu_absence: str | None = None  # why no card is listed
    unpinned_cores: int | None = None  # that it could use, whatever its CPU affinity


@dataclass
class GpuMemory:
    """The card that a fix would put data on, as it was when the run ended."""

    free: int
    total: int
    model_needs: int  # at its peak, beyond what it held then


@dataclass
class Point:
    """The run up to `time`: counts are running totals, levels are means since the last point."""

    time: float
    wait: float
    samples: int
    batches: int
    levels: dict[str, float] = field(default_factory=dict)
    untrained_samples: int = 0  # of `samples`, those of passes with no backward pass
    untrained_batches: int = 0


@dataclass
class Span:
    """One pass over a loader."""

    start: float
    end: float
    validation: bool


@dataclass
class Tally:
    """Totals over passes."""

    passes: int = 0
    batches: int = 0
    samples: int = 0
    wait: float = 0.0  # lost to fetching
    fetch: float = 0.0  # the host's time in fetching, of which a busy GPU hides some
    startup: float = 0.0  # the part of `fetch` before each pass's first batch
    step: float = 0.0  # between fetches

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*map(operator.add, _TOTALS(self), _TOTALS(other)))


_TOTALS = operator.attrgetter(*(each.name for each in fields(Tally)))


@dataclass(frozen=True)
class Line:
    """A line of the user's code."""

    file: str
    line: int
    source: str | None = None


@dataclass
class LoaderNote:
    """What the rules need to know of a loader."""

    kind: str  # "torch", "fastai", "nbgpu", "iterable" or LOADERLESS
    dataset: str = ""  # its class
    dataset_id: int | None = None  # which tells two loaders over one dataset
    binding: Binding | None = None
    dataset_binding: Binding | None = None
    built: int = 1  # loader objects like this one
    length: int | None = None  # items in the dataset
    pass_samples: int | None = None
    pass_batches: int | None = None
    batch_size: int | None = None
    workers: int = 0
    worker_cores: int | None = None  # that their CPU affinities allow, together
    shuffled: bool = False
    persistent: bool = False
    pinned: bool = False
    own_collate: bool = False  # it has a collate_fn, which runs for every batch whatever the fix
    own_iter: bool = False  # a subclass, such as Accelerate's, that a fix cannot build again
    in_lockstep: bool = False  # it tells the loop of each fetch, so cannot be fetched ahead
    by_item: bool = False  # it is preloaded, and still finishes or collates items one by one
    streamed: bool = False  # items cannot be asked for by index
    fixes: list[str] = field(default_factory=list)  # nbgpu's that it already has
    folder: str | None = None  # where its files are, if that is on a network mount
    echoes: int = 1  # times that it serves each sample it loads
    sample_bytes: float | None = None
    compact_share: float | None = None  # of those, if `preload` can hold some values in a byte
    on_device: bool = False  # its batches arrive on a GPU, so the loop need not copy them
    stored_bytes: int | None = None  # what a fix would keep, if that is not the items
    random: bool | None = None  # whether making items drew from a global generator
    without_grad: bool = False  # gradients were off at each of its fetches
    may_shard: bool = True  # its stream may give each worker a part
    repeated: bool = False  # two workers gave the same samples
    quick_step: float | None = None  # the step time that a twentieth of training steps beat
    first_steps: list[float] = field(default_factory=list)  # which may load or compile kernels
    run_trend: list[Pace] = field(default_factory=list)  # of its training steps, first to last
    pass_trend: list[Pace] = field(default_factory=list)  # of the same, by their place in a pass
    left_passes: int = 0  # after their first batch, with more to come
    started_at: Line | None = None  # where most of its first passes began
    validated_at: Line | None = None  # where the code turns from training to a pass over it
    padding: Padding | None = None
    training: Tally = field(default_factory=Tally)
    validation: Tally = field(default_factory=Tally)


@dataclass
class Site:
    """Sampled time at one line of the user's code, or in a library where there is none."""

    stage: str  # see lines/stages.py
    loader: int | None = None  # the one being fetched from, or fetched from last
    in_worker: bool = False
    file: str | None = None
    line: int | None = None
    source: str | None = None
    call: str | None = None  # the library call beneath the line
    libraries: list[str] = field(default_factory=list)  # every package beneath it
    sliced: bool = False  # a later line of its function takes a slice of the result
    after_draw: bool = False  # only in runs that release 0.1.0 saved
    excerpt: Excerpt | None = None  # around a line that reads an item's file
    made_by: str | None = None  # the loop's own line, if it makes a batch with no loader
    cpu: float = 0.0  # with the time in waiting for the process's own busy threads
    blocked: float = 0.0
    phase: str | None = None  # None in a fetch or a worker
    visits: int = 0  # the gaps between passes in which it was sampled

    @property
    def seconds(self) -> float:
        return self.cpu + self.blocked


@dataclass
class Recording:
    """Everything measured in one run."""

    machine: Machine
    name: str | None = None
    outcome: str = "finished"  # or "running", "trial", "interrupted", "failed", "died"
    seconds: float = 0.0
    one_off_seconds: float = 0.0  # nbgpu's own loading
    earlier_loading_seconds: float = 0.0  # before the watch, of data that no earlier run used
    setup_seconds: float = 0.0  # before the first pass, that loading aside
    lead_in_seconds: float | None = None  # likewise, before the first training pass
    lead_in: Tally = field(default_factory=Tally)  # the part of `validation` that came before that
    run_queue_seconds: float | None = None  # for which the loop waited for a core
    queued_steps: int = 0  # launched, but not yet begun by the GPU when the run ended
    saw_backward: bool | None = None
    on_cuda: bool = False
    on_other_gpu: bool | None = None  # Apple's or Intel's, if the machine has one
    torch_threads: int = 1
    rank: int | None = None
    world_size: int = 1
    debug_modes: list[str] = field(default_factory=list)
    step: StepNote = field(default_factory=StepNote)  # of the loader with most training steps
    gpus: list[Gpu] = field(default_factory=list)
    gpu_memory: GpuMemory | None = None
    out_of_memory: OutOfMemory | None = None
    tried: list[Tried] = field(default_factory=list)  # fixes, after the run
    loaders: list[LoaderNote] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    ranks: list["Recording"] = field(default_factory=list)  # that were merged into this one
    started: str | None = None  # the local date and time, in ISO 8601
    progress: Progress | None = None  # of a run that has not finished

    @property
    def training(self) -> Tally:
        return sum((loader.training for loader in self.loaders), Tally())

    @property
    def validation(self) -> Tally:
        return sum((loader.validation for loader in self.loaders), Tally())

    @property
    def is_loaderless(self) -> bool:
        """Whether most steps had no loader, so that samples and the wait for them are unknown."""
        steps = sum(note.training.batches for note in self.loaders if note.kind == LOADERLESS)
        return steps > self.training.batches / 2

    @property
    def samples(self) -> int | None:
        return None if self.is_loaderless else self.training.samples

    @property
    def working_seconds(self) -> float:
        """The time that every throughput is taken over: all but nbgpu's own one-off loading."""
        return max(0.0, self.seconds - self.one_off_seconds)

    @property
    def steps_per_second(self) -> float | None:
        return self._per_second(self.training.batches) if self.loaders else None

    def _per_second(self, count: float) -> float | None:
        return count / self.working_seconds if self.working_seconds else None

    @property
    def _has_fetches(self) -> bool:
        return bool(self.loaders and self.seconds) and not self.is_loaderless

    @property
    def data_wait(self) -> float | None:
        """The share of the time lost to fetching; None where no loader was seen to measure it."""
        if not self._has_fetches:
            return None
        watched = sum(rank.seconds for rank in self.ranks) or self.seconds
        return min(1.0, (self.training.wait + self.validation.wait) / watched)

    @property
    def samples_per_second(self) -> float | None:
        return self._per_second(self.training.samples) if self._has_fetches else None

    @property
    def fresh_samples_per_second(self) -> float | None:
        """The throughput without the repeats of an echoing loader."""
        fresh = sum(loader.training.samples / loader.echoes for loader in self.loaders)
        return self._per_second(fresh) if self._has_fetches else None

    @property
    def gpu_utilization(self) -> float | None:
        shares = [gpu.utilization for gpu in self.gpus if gpu.used and gpu.utilization is not None]
        return sum(shares) / len(shares) if shares else None


def total_seconds(sites: Iterable[Site]) -> float:
    return sum(site.seconds for site in sites)


def seconds_in(sites: list[Site], *stages: str) -> float:
    return total_seconds(site for site in sites if site.stage in stages)


def mean_level(points: list[Point], name: str, start: float = 0.0) -> float | None:
    """A level's mean over consecutive points that begin at `start`, weighted by time."""
    area = seconds = 0.0
    for point in points:
        if name in point.levels:
            weight = max(point.time - start, 1e-9)
            area += point.levels[name] * weight
            seconds += weight
        start = point.time
    return area / seconds if seconds else None
