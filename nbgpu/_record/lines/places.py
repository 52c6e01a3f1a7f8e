"""From a stack to its stage of training, the user's line and the library call beneath."""

import functools
import re
import sys
from types import ModuleType
from typing import NamedTuple

import torch

from nbgpu._machine.accelerator import CUDA_STARTUP, GRAPH_REPLAY
from nbgpu._marks import FETCH, mark_on
from nbgpu._record.lines import stages
from nbgpu._record.lines.instructions import callee, is_entry, line_at
from nbgpu._user_code.source import Stack, is_users_text

_BRANCH = "branch"  # a function whose stage depends on which call it is in
_WORKER_LOOP = "worker_loop"
_FETCH_EDGES = (_WORKER_LOOP, FETCH)
_BRANCHES = (_BRANCH, stages.WORKER_START)

# A library's module or package, or one function in it -> its mark. The most specific entry wins.
# nbgpu's own code carries its marks itself: see `nbgpu._marks`.
_MARKS = {
    **dict.fromkeys(("bdb", "pdb", "_pydevd_bundle.pydevd_frame"), stages.DEBUGGER),
    "pydevd:do_wait_suspend": stages.DEBUGGER,
    "torch.utils.data._utils.worker:_worker_loop": _WORKER_LOOP,
    "torch.utils.data._utils.fetch:fetch": _BRANCH,
    "torch.utils.data._utils.pin_memory": stages.BATCH_COPY,
    "torch.utils.data.dataloader:_try_get_data": stages.WORKER_WAIT,
    "torch.utils.data.dataloader:_shutdown_workers": stages.WORKER_START,
    "torch.utils.data.dataloader:__init__": stages.WORKER_START,
    "torch.utils.data.dataloader:_reset": stages.WORKER_START,
    "torch.utils.data.dataloader:_next_index": stages.SAMPLER,
    "torch.multiprocessing.reductions": stages.HANDOVER,
    "fastai.data.load:__iter__": _BRANCH,
    "fastai.data.load:do_batch": stages.COLLATE,
    "fastai.data.load:do_item": stages.ITEM,
    "fastai.torch_core:to_device": stages.BATCH_COPY,
    "torch.fx.traceback:format_stack": stages.ANOMALY,
    "torch.distributed.distributed_c10d": stages.COLLECTIVE,
    "torch.nn.parallel.distributed:_distributed_broadcast_coalesced": stages.COLLECTIVE,
    **dict.fromkeys(("torch.serialization", "safetensors", "pickle", "joblib"), stages.CHECKPOINT),
    **dict.fromkeys(("logging", "tqdm", "fastprogress", "rich"), stages.LOGGING),
    **dict.fromkeys(("matplotlib", "ipykernel.iostream"), stages.LOGGING),
    **dict.fromkeys(("wandb", "mlflow", "tensorboard", "torch.utils.tensorboard"), stages.LOGGING),
    **dict.fromkeys(("torch.nn", "torch.autograd", "torch.optim"), stages.MODEL),
    "fastai.optimizer": stages.MODEL,
    **dict.fromkeys(("importlib", "_frozen_importlib", CUDA_STARTUP), stages.STARTUP),
    **dict.fromkeys(("torch._dynamo.convert_frame", "torch._inductor.compile_fx"), stages.STARTUP),
    GRAPH_REPLAY: stages.MODEL,
    "torch._tensor_str": stages.SYNC,
}
# Between fetches, the first of these marks that a stack has is its stage.
_OVERRIDING = (stages.IGNORED, stages.STARTUP, stages.ANOMALY, stages.COLLECTIVE, stages.CHECKPOINT)
# The last name of a C call -> its stage.
_CALLS = {
    **dict.fromkeys(("item", "cpu", "tolist", "synchronize", "_cuda_synchronize"), stages.SYNC),
    **dict.fromkeys(("to", "cuda", "pin_memory"), stages.COPY),
    **dict.fromkeys(("collect", "_cuda_emptyCache"), stages.CLEANUP),
    "print": stages.LOGGING,
}
# These wait for the GPU too: they give a Python value, or a tensor whose size depends on values.
_CONVERSIONS = ("bool", "float", "int")
_TORCH_SYNCS = ("equal", "allclose", "nonzero", "argwhere", "masked_select", "_unique2", "bincount")
# Calls of torch, and names of the user's functions, that make a batch more often than a result.
_GATHERS = ("tensor", "as_tensor", "from_numpy", "FloatTensor", "LongTensor", "randperm")
_BATCHERS = re.compile(r"batch|sample|collate|augment")
# Time under these is the step's own unless a mark says otherwise.
_FRAMEWORKS = frozenset(
    {"torch", "torchvision", "torchaudio", "timm", "kornia", "einops", "nbgpu"}
    | {"fastai", "fastcore", "fasttransform", "plum"}
    | {"lightning", "pytorch_lightning", "lightning_fabric", "transformers", "accelerate"}
)

# These only pass calls along, so they say nothing about what is slow.
_PLUMBING = (
    "torch.nn.modules.module",
    "torch.utils.data",
    "torchvision.datasets",
    "fastai.data",
    "fastcore",
    "fasttransform",
    "plum",
    "nbgpu",
)


@functools.lru_cache(maxsize=8192)
def _library_mark(module: str, function: str) -> str | None:
    """What a library's frame says about the stage of its stack, if anything."""
    mark = _MARKS.get(f"{module}:{function}")
    while module and mark is None:
        mark, module = _MARKS.get(module), module.rpartition(".")[0]
    return mark


def _library_of(module: str) -> str:
    """The package, and for those that do many things the subpackage."""
    parts = module.split(".")
    if parts[:2] in (["torch", "amp"], ["torch", "optim"]):
        return ".".join(parts[:2])
    return ".".join(parts[: {"torchvision": 2, "fastai": 3}.get(parts[0], 1)])


def _in_fetch(marks: set[str | None], calls: set[str | None], users: bool, in_worker: bool) -> str:
    """The stage of a stack in a fetch. `calls` are those that its branching frames are making."""
    if unrecorded := marks & {stages.DEBUGGER, stages.IGNORED}:
        return stages.DEBUGGER if stages.DEBUGGER in unrecorded else stages.IGNORED
    if in_worker and _BRANCH not in marks:
        return stages.IGNORED  # waiting for its next task
    if calls & {"iter", "self.get_idxs"}:  # a sampler may do all of its work as a pass starts
        marks.add(stages.SAMPLER)
    elif "self.after_batch" in calls:
        marks.add(stages.BATCH_TRANSFORM)
    elif "self.collate_fn" in calls:
        marks.add(stages.COLLATE)
    elif users or calls & {None, "next", "self.dataset.__getitems__"}:
        marks.add(stages.ITEM)
    return next((stage for stage in stages.FETCH_STAGES if stage in marks), stages.LOADER)


def _in_loop(marks: set[str | None], caller: str | None, call: str | None, module: str) -> str:
    """The stage of a stack between fetches.

    `caller` is the library that the user's line called; `call` is what `module` is calling.
    """
    if stages.DEBUGGER in marks:
        return stages.DEBUGGER
    for stage in _OVERRIDING:
        if stage in marks:
            return stage
    name = (call or "").rpartition(".")[2]
    if stages.SYNC in marks or _CALLS.get(name) == stages.SYNC or call in _CONVERSIONS:
        return stages.SYNC  # also under a logger that was handed a tensor
    if stages.LOGGING in marks:
        return stages.LOGGING
    if stages.WORKER_START in marks:
        return stages.CLEANUP  # outside a fetch, these are the workers of a pass that was dropped
    if name == "to" and stages.MODEL in marks:
        return stages.MODEL  # within a model, this changes the dtype
    if name in _CALLS:
        return _CALLS[name]
    if stages.MODEL in marks or _calls_torch(caller, call or "", module):
        return stages.SYNC if name in _TORCH_SYNCS else stages.MODEL
    return stages.HOST


def _calls_torch(caller: str | None, call: str, module: str) -> bool:
    """Whether the user's line calls a framework, in Python or directly in C."""
    if caller is not None:
        return caller.partition(".")[0] in _FRAMEWORKS
    owner, dot, name = call.rpartition(".")
    root = getattr(sys.modules.get(module), "__dict__", {}).get(owner.partition(".")[0])
    if isinstance(root, ModuleType):
        return root.__name__.partition(".")[0] in _FRAMEWORKS
    return bool(dot) and hasattr(torch.Tensor, name)


class Place(NamedTuple):
    """What a stack was doing: its stage, the user's line, and the library call beneath."""

    stage: str
    in_worker: bool = False
    file: str | None = None
    line: int | None = None
    call: str | None = None
    libraries: tuple[str, ...] = ()
    callers: tuple[tuple[str, int], ...] = ()  # the user's lines, if it may be making a batch


def locate(stack: Stack) -> Place:
    """What a stack, innermost frame first, was doing."""
    # A signal is often handled on entering a function, which has then used no time yet.
    if len(stack) > 1 and is_entry(*stack[0][:2]):
        stack = stack[1:]
    marks = [mark_on(code) or _library_mark(module, code.co_name) for code, _, module in stack]
    debuggers = [at[0] for at, mark in zip(stack, marks, strict=True) if mark == stages.DEBUGGER]
    if debuggers and debuggers[-1].co_name == "<module>":  # it is only imported, as by fastai
        marks = [None if mark == stages.DEBUGGER else mark for mark in marks]
    # What is above the fetch is the loop, or in a forked worker a stale copy of it.
    edge = next((i for i, mark in enumerate(marks) if mark in _FETCH_EDGES), None)
    in_worker = edge is not None and marks[edge] == _WORKER_LOOP
    stack, marks = stack[:edge], marks[:edge]
    user = next((i for i, at in enumerate(stack) if is_users_text(at[0].co_filename)), None)
    beneath = stack[:user]
    leaf_call = callee(*stack[0][:2]) if stack else None
    if edge is None:
        caller = beneath[-1][2] if beneath else None
        stage = _in_loop(set(marks), caller, leaf_call, stack[0][2])
    else:
        frames = zip(stack, marks, strict=True)
        callees = ((callee(*at[:2]), mark) for at, mark in frames if mark in _BRANCHES)
        calls = {name for name, mark in callees if mark == _BRANCH or name == "iter"}
        stage = _in_fetch(set(marks), calls, user is not None, in_worker)
    telling = [
        (code, offset, module)
        for code, offset, module in beneath
        if not (module.startswith(_PLUMBING) or code.co_qualname.startswith("Compose."))
    ]
    if user is None and edge is None:
        telling = telling[:1]
    if stack and stack[0][2].startswith("nbgpu."):
        leaf_call = None  # our own variables' names would mean nothing to the user
    call = f"{telling[-1][2]}.{telling[-1][0].co_qualname}" if telling else leaf_call
    libraries = tuple(sorted({_library_of(module) for _, _, module in telling}))
    if stage == stages.STARTUP and "importlib" in libraries:
        libraries = ("importlib",)  # or one long import would crowd out every other site
    if user is None:
        return Place(stage, in_worker, None, None, call, libraries)
    code, offset, _ = stack[user]
    place = Place(stage, in_worker, code.co_filename, line_at(code, offset), call, libraries)
    gathers = (call or "").rpartition(".")[2] in _GATHERS or _BATCHERS.search(code.co_name)
    if stage == stages.HOST or (stage == stages.MODEL and stages.MODEL not in marks and gathers):
        own = (each for each in stack[user:] if is_users_text(each[0].co_filename))
        return place._replace(callers=tuple((c.co_filename, line_at(c, at)) for c, at, _ in own))
    return place
