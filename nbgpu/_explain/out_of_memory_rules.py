"""The rule for a run that died for lack of GPU memory."""

from collections.abc import Iterator

from nbgpu._explain.finding import Finding
from nbgpu._explain.precision_rules import HALVES, fast_half, is_half, switch_to
from nbgpu._record.out_of_memory import CACHED, FREE, OTHERS, OutOfMemory, census, tensors
from nbgpu._record.out_of_memory.recovery import Recovery
from nbgpu._record.recording import Recording
from nbgpu._units import format_bytes

_LISTED_HOLDERS = 4
_SMALLER_BATCH = (
    "Halve the batch size, or let nbgpu.find_batch_size choose one; gradient accumulation can "
    "keep the effective batch size the same."
)
_ADVICE = {
    tensors.GRADIENTS: "A smaller batch does not shrink the gradients. Freeze some layers, or "
    "train adapters (LoRA). These change training.",
    tensors.OPTIMIZER: "A smaller batch does not shrink the optimizer's state. Freeze some layers, "
    "or use an optimizer that keeps less, such as Adafactor or SGD. These change training.",
    tensors.OUR_DATA: "The data that nbgpu keeps on the GPU leaves the model too little room. Keep "
    'it in RAM instead: pass device="cpu" to preload or load, or leave out cache\'s gpu=.',
    tensors.DATA: "Keep your data in RAM, and move it to the GPU a batch at a time.",
    CACHED: "The free memory is in pieces that are too small. Call torch.cuda.empty_cache() and "
    "try again. If that fails, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before "
    "starting Python.",
    OTHERS: "Shut down other notebooks and programs that use this GPU; nvidia-smi lists them.",
}
_HOLDERS = {
    census.ERROR: "an earlier error's traceback",
    census.GARBAGE: "objects that await the garbage collector",
}


def out_of_memory(recording: Recording) -> Iterator[Finding]:
    run = next((each for each in (*recording.ranks, recording) if each.out_of_memory), None)
    if run is None or (failure := run.out_of_memory) is None:
        return
    message = "The GPU ran out of memory"
    message += f" on rank {run.rank}" if recording.ranks else ""
    message += f": {format_bytes(failure.wanted)} more did not fit." if failure.wanted else "."
    where = f"It happened at {failure.file}, line {failure.line}:" if failure.line else ""
    recovery = None if recording.ranks else failure.recovery
    yield Finding(
        "out_of_memory",
        1.0,
        message,
        " ".join(filter(None, (_breakdown(failure), _leftovers(failure), where))),
        failure.file,
        failure.line,
        failure.source,
        fix=_code(recovery) if recovery else None,
        advice=f"{_advice(failure, run)} {_about_the_code(recovery) if recovery else ''}".strip(),
    )


def _breakdown(failure: OutOfMemory) -> str:
    if not (total := sum(failure.parts.values())):
        return "This process holds no GPU memory, so nbgpu cannot tell what is using it."
    parts = sorted(failure.parts.items(), key=lambda part: (part[0] == FREE, -part[1]))
    sizes = ", ".join(f"{name} {format_bytes(size)}" for name, size in parts if size > total / 1000)
    return f"Of {format_bytes(total)}: {sizes}."


def _leftovers(failure: OutOfMemory) -> str:
    holders = failure.leftovers[:_LISTED_HOLDERS]
    named = ", ".join(f"{_name_of(each)} ({format_bytes(each.nbytes)})" for each in holders)
    return named and f"The leftovers, which this step does not need, are held by {named}."


def _name_of(holder: census.Leftover) -> str:
    if holder.kind == census.OUTPUT:
        return f"Out[{holder.name.removeprefix('_')}]"
    return _HOLDERS.get(holder.kind, holder.name)


def _advice(failure: OutOfMemory, run: Recording) -> str:
    held = {name: size for name, size in failure.parts.items() if name != FREE}
    if not held:
        return f"{_ADVICE[OTHERS]} If there are none: {_SMALLER_BATCH}"
    largest = max(held, key=held.__getitem__)
    if (failure.wanted or 0) > held[largest] + failure.parts[FREE]:
        return (
            "That one tensor is larger than anything else on the card. Check the shapes on that "
            "line, where broadcasting may multiply two sizes. If they are right, work on smaller "
            "batches or pieces."
        )
    if largest == tensors.ACTIVATIONS and failure.evaluates_with_gradients:
        return (
            "The model is in eval mode, and still keeps its activations for a backward pass. If "
            f"you are not training it, call it inside `with torch.no_grad():`. {_SMALLER_BATCH}"
        )
    half = fast_half(run)
    if largest == tensors.ACTIVATIONS:
        mixed = (
            f", and so does mixed precision: {switch_to(half, run, trains=True)}"
            if half and not is_half(run)
            else ""
        )
        return (
            f"{_SMALLER_BATCH} Gradient checkpointing shrinks the activations, and keeps training "
            f"the same. Smaller inputs change training{mixed}."
        )
    if largest == tensors.WEIGHTS:
        halved = "" if run.step.code.weights in HALVES else f"in {half or 'float16'} or "
        return (
            "The model itself is too large for this card, whatever the batch size. Load it "
            f"{halved}quantized, train only a part of it, or choose a smaller one. These change "
            "training."
        )
    if largest != census.LEFTOVERS:
        return _ADVICE[largest]
    for holder in failure.leftovers[:1]:
        if holder.kind == census.PILE:
            return (
                f"At {holder.where}, {holder.name} grows with each step: {holder.source}. Keep a "
                "tensor as x.detach().cpu() and a number as x.item(), and drop a model once you "
                "are done with it. Training stays the same."
            )
    return "Free the leftovers before you train. Training stays the same."


def _about_the_code(recovery: Recovery) -> str:
    words = "First run this in a new cell: it frees the memory without a restart, and ends %debug."
    if lost := recovery.variables + recovery.containers:
        words += f" It discards {', '.join(lost)}: leave out any that you still need."
    return words


def _code(recovery: Recovery) -> str:
    """Lets go of the step and the leftovers. It can be run twice, which `del` could not."""
    dropped = (names for names in (recovery.variables, recovery.spent) if names)
    lines = [
        "import gc, sys, torch",
        *(" = ".join([*names, "None"]) for names in dropped),
        *(f"{name}.clear()" for name in recovery.containers),
        *(f"{name} = {name}.detach()" for name in recovery.sums),
        *(f"{name}.zero_grad()" for name in recovery.models),
        *(f'get_ipython().run_line_magic("xdel", "{name}")' for name in recovery.outputs),
        "sys.last_type = sys.last_value = sys.last_exc = sys.last_traceback = None",
        "get_ipython().InteractiveTB.tb = get_ipython().InteractiveTB.pdb = None",
        "get_ipython().last_execution_result = None",
        "gc.collect()",
        "torch.cuda.empty_cache()",
    ]
    return "\n".join(lines)
