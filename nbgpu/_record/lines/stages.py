"""From a stack to its stage of training, the user's line and the library call beneath."""

import ast
import functools
import itertools
import linecache
import opcode
import re
import sys
from types import CodeType, ModuleType
from typing import NamedTuple

import torch

from nbgpu._machine.accelerator import CUDA_STARTUP, GRAPH_REPLAY
from nbgpu._marks import FETCH, mark_on
from nbgpu._marks import IGNORED as IGNORED
from nbgpu._marks import THREAD_WAIT as THREAD_WAIT
from nbgpu._user_code.source import Stack, is_users_text, parse, position

# Within a fetch.
ITEM = "item"
COLLATE = "collate"
HANDOVER = "handover"  # receiving a worker's batch
WORKER_WAIT = "worker_wait"
WORKER_START = "worker_start"
BATCH_TRANSFORM = "batch_transform"
BATCH_COPY = "batch_copy"
SAMPLER = "sampler"  # choosing indices, which the training process does whatever the workers
LOADER = "loader"  # the loader's own bookkeeping
FETCH_STAGES = (
    SAMPLER,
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
BATCHING = "batching"  # host work that makes the batches of a loop with no loader
STARTUP = "startup"  # imports and compilation, which happen once
OVERHEAD_STAGES = (HOST, CHECKPOINT, LOGGING, CLEANUP)

# Never recorded.
DEBUGGER = "debugger"
FORK = "fork"  # a function whose stage depends on which call it is in
WORKER_LOOP = "worker_loop"
FETCH_EDGES = (WORKER_LOOP, FETCH)
_FORKS = (FORK, WORKER_START)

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
    "torch.utils.data.dataloader:_reset": WORKER_START,
    "torch.utils.data.dataloader:_next_index": SAMPLER,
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
    GRAPH_REPLAY: MODEL,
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
# Calls of torch, and names of the user's functions, that make a batch more often than a result.
_GATHERS = ("tensor", "as_tensor", "from_numpy", "FloatTensor", "LongTensor", "randperm")
_BATCHERS = re.compile(r"batch|sample|collate|augment")
# Time under these is the step's own unless a mark says otherwise.
_FRAMEWORKS = frozenset(
    {"torch", "torchvision", "torchaudio", "timm", "kornia", "einops", "nbgpu"}
    | {"fastai", "fastcore", "fasttransform", "plum"}
    | {"lightning", "pytorch_lightning", "lightning_fabric", "transformers", "accelerate"}
)

_RESUME = opcode.opmap["RESUME"]
_HANDLE_SIGNALS = ("CALL", "JUMP_BACKWARD")
_TRUTH_TESTS = frozenset(
    number
    for name, number in opcode.opmap.items()
    if re.fullmatch(r"TO_BOOL|UNARY_NOT|(POP_)?JUMP_(FORWARD_)?IF_(TRUE|FALSE)(_OR_POP)?", name)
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


def _in_fetch(marks: set[str | None], forks: set[str | None], users: bool, in_worker: bool) -> str:
    if unrecorded := marks & {DEBUGGER, IGNORED}:
        return DEBUGGER if DEBUGGER in unrecorded else IGNORED
    if in_worker and FORK not in marks:
        return IGNORED  # waiting for its next task
    if forks & {"iter", "self.get_idxs"}:  # a sampler may do all of its work as a pass starts
        marks.add(SAMPLER)
    elif "self.after_batch" in forks:
        marks.add(BATCH_TRANSFORM)
    elif "self.collate_fn" in forks:
        marks.add(COLLATE)
    elif users or forks & {None, "next", "self.dataset.__getitems__"}:
        marks.add(ITEM)
    return next((stage for stage in FETCH_STAGES if stage in marks), LOADER)


def _in_loop(marks: set[str | None], caller: str | None, call: str | None, module: str) -> str:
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
    # A signal is often handled on entering a function, which has then used no time yet.
    if len(stack) > 1 and is_entry(*stack[0][:2]):
        stack = stack[1:]
    marks = [mark_on(code) or _library_mark(module, code.co_name) for code, _, module in stack]
    debuggers = [at[0] for at, mark in zip(stack, marks, strict=True) if mark == DEBUGGER]
    if debuggers and debuggers[-1].co_name == "<module>":  # it is only imported, as by fastai
        marks = [None if mark == DEBUGGER else mark for mark in marks]
    # What is above the fetch is the loop, or in a forked worker a stale copy of it.
    edge = next((i for i, mark in enumerate(marks) if mark in FETCH_EDGES), None)
    in_worker = edge is not None and marks[edge] == WORKER_LOOP
    stack, marks = stack[:edge], marks[:edge]
    user = next(
        (i for i, (code, _, _) in enumerate(stack) if is_users_text(code.co_filename)), None
    )
    beneath = stack[:user]
    leaf_call = _callee(*stack[0][:2]) if stack else None
    if edge is None:
        caller = beneath[-1][2] if beneath else None
        stage = _in_loop(set(marks), caller, leaf_call, stack[0][2])
    else:
        callees = ((_callee(*at[:2]), m) for at, m in zip(stack, marks, strict=True) if m in _FORKS)
        calls = {callee for callee, mark in callees if mark == FORK or callee == "iter"}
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
    if stage == STARTUP and "importlib" in libraries:
        libraries = ("importlib",)  # or one long import would crowd out every other site
    if user is None:
        return Place(stage, in_worker, None, None, call, libraries)
    code, offset, _ = stack[user]
    place = Place(stage, in_worker, code.co_filename, _line_at(code, offset), call, libraries)
    gathers = (call or "").rpartition(".")[2] in _GATHERS or _BATCHERS.search(code.co_name)
    if stage == HOST or (stage == MODEL and MODEL not in marks and gathers):
        own = (each for each in stack[user:] if is_users_text(each[0].co_filename))
        return place._replace(callers=tuple((c.co_filename, _line_at(c, at)) for c, at, _ in own))
    return place


def _line_at(code: CodeType, offset: int) -> int:
    """An instruction's line. A loop's jump may have none, and gets that of the one before it."""
    lines = [line for start, _, line in code.co_lines() if line and start <= offset]
    return lines[-1] if lines else code.co_firstlineno


def is_entry(code: CodeType, offset: int) -> bool:
    return code.co_code[max(0, offset)] == _RESUME


@functools.lru_cache(maxsize=1024)
def subscripts_before(code: CodeType, offset: int) -> list[int]:
    """The offsets of the subscripts between a call and the one before, which handle no signal."""
    instructions = [(at, opcode.opname[code.co_code[at]]) for at in range(offset, 0, -2)]
    earlier = [each for each in instructions if each[1] != "CACHE"][1:]
    since = itertools.takewhile(lambda each: not each[1].startswith(_HANDLE_SIGNALS), earlier)
    return [at for at, name in since if name.endswith(("_SUBSCR", "_SLICE"))]


def is_truth_test(code: CodeType, offset: int) -> bool:
    """Whether an instruction takes the truth of a value, as in `if loss.isnan():`."""
    return code.co_code[max(0, offset)] in _TRUTH_TESTS


def _callee(code: CodeType, offset: int) -> str | None:
    """What an instruction calls, as written: C functions have no frame to name them."""
    if is_truth_test(code, offset):
        return "bool"
    return _cached_callee(code.co_filename, code, offset)  # equal code may come from two files


@functools.lru_cache(maxsize=4096)
def _cached_callee(file: str, code: CodeType, offset: int) -> str | None:
    first, last, start, end = position(code, offset)
    if first is None or last is None or start is None:
        return None
    lines = [line.encode() for line in linecache.getlines(file)[first - 1 : last]]
    if not lines:
        return None
    lines[-1] = lines[-1][:end]
    lines[0] = lines[0][start:]
    match parse(f"({b''.join(lines).decode(errors='replace')})").body:
        case [ast.Expr(ast.Call(func=function))]:
            return _dotted(function)
    return None


def _dotted(node: ast.expr) -> str:
    """A callee as written: `gc.collect`, or `.item` for a method of something with no name."""
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""
