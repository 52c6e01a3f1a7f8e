"""Names the stage of training that a stack is in, from the library functions on it."""

import functools
import sys
from types import CodeType, ModuleType

import torch

from nbgpu._machine.accelerator import CUDA_STARTUP
from nbgpu._marks import FETCH, mark_on
from nbgpu._marks import IGNORED as IGNORED
from nbgpu._marks import THREAD_WAIT as THREAD_WAIT

# Within a fetch.
ITEM = "item"
COLLATE = "collate"
HANDOVER = "handover"  # receiving a worker's batch
WORKER_WAIT = "worker_wait"
WORKER_START = "worker_start"
BATCH_TRANSFORM = "batch_transform"
BATCH_COPY = "batch_copy"
LOADER = "loader"  # the loader's own bookkeeping
FETCH_STAGES = (
    HANDOVER,
    WORKER_START,
    WORKER_WAIT,
    THREAD_WAIT,
    BATCH_COPY,
    COLLATE,
    BATCH_TRANSFORM,
    ITEM,
    LOADER,
)

# Between fetches.
MODEL = "model"
COPY = "copy"
SYNC = "sync"
COLLECTIVE = "collective"
ANOMALY = "anomaly"
CHECKPOINT = "checkpoint"
LOGGING = "logging"
CLEANUP = "cleanup"
HOST = "host"  # other work that is not the model's
STARTUP = "startup"  # imports and compilation, which happen once
OVERHEAD_STAGES = (HOST, CHECKPOINT, LOGGING, CLEANUP)

# Never recorded.
DEBUGGER = "debugger"
FORK = "fork"  # a function whose stage depends on which call it is in
WORKER_LOOP = "worker_loop"
FETCH_EDGES = (WORKER_LOOP, FETCH)

# A library's module or package, or one function in it -> its mark. The most specific entry wins.
# nbgpu's own code carries its marks itself: see `nbgpu._marks`.
_MARKS = {
    **dict.fromkeys(("bdb", "pdb", "_pydevd_bundle.pydevd_frame"), DEBUGGER),
    "pydevd:do_wait_suspend": DEBUGGER,
    "torch.utils.data._utils.worker:_worker_loop": WORKER_LOOP,
    "torch.utils.data._utils.fetch:fetch": FORK,
    "torch.utils.data._utils.pin_memory": BATCH_COPY,
    "torch.utils.data.dataloader:_try_get_data": WORKER_WAIT,
    "torch.utils.data.dataloader:_shutdown_workers": WORKER_START,
    "torch.utils.data.dataloader:__init__": WORKER_START,
    "torch.multiprocessing.reductions": HANDOVER,
    "fastai.data.load:__iter__": FORK,
    "fastai.data.load:do_batch": COLLATE,
    "fastai.data.load:do_item": ITEM,
    "fastai.torch_core:to_device": BATCH_COPY,
    "torch.fx.traceback:format_stack": ANOMALY,
    "torch.distributed.distributed_c10d": COLLECTIVE,
    "torch.nn.parallel.distributed:_distributed_broadcast_coalesced": COLLECTIVE,
    **dict.fromkeys(("torch.serialization", "safetensors", "pickle", "joblib"), CHECKPOINT),
    **dict.fromkeys(
        ("logging", "tqdm", "fastprogress", "rich", "matplotlib", "ipykernel.iostream"), LOGGING
    ),
    **dict.fromkeys(("wandb", "mlflow", "tensorboard", "torch.utils.tensorboard"), LOGGING),
    **dict.fromkeys(("torch.nn", "torch.autograd", "torch.optim", "fastai.optimizer"), MODEL),
    **dict.fromkeys(("importlib", "_frozen_importlib", CUDA_STARTUP), STARTUP),
    **dict.fromkeys(("torch._dynamo.convert_frame", "torch._inductor.compile_fx"), STARTUP),
    "torch._tensor_str": SYNC,
}
# The last name of a C call -> its stage.
_CALLS = {
    **dict.fromkeys(("item", "cpu", "tolist", "synchronize", "_cuda_synchronize"), SYNC),
    **dict.fromkeys(("to", "cuda", "pin_memory"), COPY),
    **dict.fromkeys(("collect", "_cuda_emptyCache"), CLEANUP),
    "print": LOGGING,
}
# These wait for the GPU too: they give a Python value, or a tensor whose size depends on values.
_CONVERSIONS = ("bool", "float", "int")
_TORCH_SYNCS = ("equal", "allclose", "nonzero", "argwhere", "masked_select", "_unique2", "bincount")
# Time under these is the step's own unless a mark says otherwise.
_FRAMEWORKS = frozenset(
    {"torch", "torchvision", "torchaudio", "timm", "kornia", "einops", "nbgpu"}
    | {"fastai", "fastcore", "fasttransform", "plum"}
    | {"lightning", "pytorch_lightning", "lightning_fabric", "transformers", "accelerate"}
)


def mark_of(code: CodeType, module: str) -> str | None:
    """What a frame says about the stage of its stack, if anything."""
    return mark_on(code) or _library_mark(module, code.co_name)


@functools.lru_cache(maxsize=8192)
def _library_mark(module: str, function: str) -> str | None:
    mark = _MARKS.get(f"{module}:{function}")
    while module and mark is None:
        mark, module = _MARKS.get(module), module.rpartition(".")[0]
    return mark


def library_of(module: str) -> str:
    """The package, and for those that do many things the subpackage."""
    parts = module.split(".")
    if parts[:2] == ["torch", "amp"]:
        return "torch.amp"
    return ".".join(parts[: {"torchvision": 2, "fastai": 3}.get(parts[0], 1)])


def in_fetch(marks: set[str | None], forks: set[str | None], users: bool, in_worker: bool) -> str:
    if unrecorded := marks & {DEBUGGER, IGNORED}:
        return DEBUGGER if DEBUGGER in unrecorded else IGNORED
    if in_worker and FORK not in marks:
        return IGNORED  # waiting for its next task
    if "self.after_batch" in forks:
        marks.add(BATCH_TRANSFORM)
    elif "self.collate_fn" in forks:
        marks.add(COLLATE)
    elif users or forks & {None, "next", "self.dataset.__getitems__"}:
        marks.add(ITEM)
    return next((stage for stage in FETCH_STAGES if stage in marks), LOADER)


def in_loop(marks: set[str | None], caller: str | None, call: str | None, module: str) -> str:
    """The stage of a stack between fetches.

    `caller` is the library that the user's line called; `call` is what `module` is calling.
    """
    if DEBUGGER in marks:
        return DEBUGGER
    for stage in (IGNORED, STARTUP, ANOMALY, COLLECTIVE, CHECKPOINT):
        if stage in marks:
            return stage
    name = (call or "").rpartition(".")[2]
    if SYNC in marks or _CALLS.get(name) == SYNC or call in _CONVERSIONS:
        return SYNC  # also under a logger that was handed a tensor
    if LOGGING in marks:
        return LOGGING
    if WORKER_START in marks:
        return CLEANUP  # outside a fetch, these are the workers of a pass that was dropped
    if name == "to" and MODEL in marks:
        return MODEL  # within a model, this changes the dtype
    if name in _CALLS:
        return _CALLS[name]
    if MODEL in marks or _calls_torch(caller, call or "", module):
        return SYNC if name in _TORCH_SYNCS else MODEL
    return HOST


def _calls_torch(caller: str | None, call: str, module: str) -> bool:
    """Whether the user's line calls a framework, in Python or directly in C."""
    if caller is not None:
        return caller.partition(".")[0] in _FRAMEWORKS
    owner, dot, name = call.rpartition(".")
    root = getattr(sys.modules.get(module), "__dict__", {}).get(owner.partition(".")[0])
    if isinstance(root, ModuleType):
        return root.__name__.partition(".")[0] in _FRAMEWORKS
    return bool(dot) and hasattr(torch.Tensor, name)
