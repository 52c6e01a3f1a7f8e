"""The half precision that suits the card, and the rule for one that does not."""

from collections.abc import Iterator

from nbgpu._explain.costs import Costs
from nbgpu._explain.finding import Finding
from nbgpu._machine.accelerator import NATIVE_BFLOAT16, TENSOR_CORES
from nbgpu._record.recording import Gpu, Recording
from nbgpu._user_code.step import ACCELERATE, FASTAI, LIGHTNING, TRANSFORMERS

HALVES = ("float16", "bfloat16")
_SWITCHES = {  # for each of those
    FASTAI: ("learn.to_fp16()", "learn.to_bf16()"),
    TRANSFORMERS: ("TrainingArguments(fp16=True)", "TrainingArguments(bf16=True)"),
    LIGHTNING: ('Trainer(precision="16-mixed")', 'Trainer(precision="bf16-mixed")'),
    ACCELERATE: ('Accelerator(mixed_precision="fp16")', 'Accelerator(mixed_precision="bf16")'),
}


def fast_half(recording: Recording) -> str | None:
    """The dtype for the tensor cores of the cards in use; None if one has none."""
    cards = [gpu for gpu in recording.gpus if gpu.used]
    if not cards or not all(map(_has_tensor_cores, cards)):
        return None
    return "float16" if any(map(_emulates_bfloat16, cards)) else "bfloat16"


def is_half(recording: Recording) -> bool:
    step = recording.step
    return step.precision in HALVES or "mixed_precision" in (step.tuned or ())


def switch_to(dtype: str, recording: Recording, *, trains: bool) -> str:
    """How mixed precision is turned on in this kind of loop."""
    code = recording.step.code
    if code.owner in _SWITCHES:
        return _SWITCHES[code.owner][HALVES.index(dtype)].replace("learn", code.model)
    scaler = " with a torch.amp.GradScaler" if trains and dtype == "float16" else ""
    return f'torch.autocast("cuda", torch.{dtype}){scaler}'


def emulated_bf16(costs: Costs) -> Iterator[Finding]:
    """Its share is the time for which the GPU worked on the steps, of which only some is lost."""
    recording, step = costs.recording, costs.recording.step
    card = next((gpu for gpu in recording.gpus if gpu.used and _emulates_bfloat16(gpu)), None)
    if card is None or step.precision != "bfloat16":
        return
    trains, in_weights = recording.saw_backward is not False, step.code.weights == "bfloat16"
    if not fast_half(recording):
        advice = "Use float32: this card has no tensor cores."
    elif in_weights and not trains:
        advice = "Load the weights as torch.float16, and check that the outputs stay finite."
    else:
        # A GradScaler refuses float16 gradients.
        start = "Keep the weights that you train in float32, and use" if in_weights else "Use"
        anew = ", on a new Learner" if step.code.owner == FASTAI else ""  # or it would have both
        advice = (
            f"{start} float16 in its place: {switch_to('float16', recording, trains=trains)}{anew}."
        )
    where = f" It comes from {step.file}, line {step.line}:" if step.line else ""
    busy = recording.gpu_utilization
    yield Finding(
        "emulated_bf16",
        costs.share(recording.training.step) if busy is None else busy,
        f"The model runs in bfloat16, which a {card.name} can only emulate, slowly.",
        f"torch.cuda.is_bf16_supported() is True on this GPU, but that counts emulation.{where}",
        step.file,
        step.line,
        step.source,
        advice=f"{advice} This changes {'training' if trains else 'the results a little'}.",
    )


def _has_tensor_cores(gpu: Gpu) -> bool:
    return (gpu.capability or 0) >= TENSOR_CORES and "GTX" not in gpu.name


def _emulates_bfloat16(gpu: Gpu) -> bool:
    return gpu.capability is not None and gpu.capability < NATIVE_BFLOAT16
