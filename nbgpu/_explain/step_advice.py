"""What to do where the step itself is the limit."""

from nbgpu._explain import thresholds
from nbgpu._explain.precision_rules import fast_half, is_half, switch_to
from nbgpu._record.recording import Recording
from nbgpu._user_code.step import FASTAI, OWN_LOSS, TRANSFORMERS


def faster_step(recording: Recording) -> str | None:
    """The advice for a loop whose model is the limit."""
    return " ".join(filter(None, (tuning(recording), _mixed_precision(recording)))) or None


def fuller_step(recording: Recording) -> str:
    """The advice for steps that give the GPU too little to do."""
    ways = tuning(recording) or _compiling(recording), _mixed_precision(recording)
    return " ".join(filter(None, (*ways, _larger_batch(recording))))


def tuning(recording: Recording) -> str | None:
    """The offer of `tune_step`, if it can stand in for this step."""
    if not _is_tunable(recording):
        return None
    code, offer = recording.step.code, "To find a faster way to run the same step,"
    if code.owner == FASTAI:
        return f"{offer} call nbgpu.tune_step({code.model}) before you fit."
    # The user's own autocast goes with the loop's body.
    mixed = ", mixed_precision=True" if recording.step.autocast and fast_half(recording) else ""
    clipping = f", max_grad_norm={code.max_grad_norm}" if code.max_grad_norm else ""
    options = f"optimizer={code.optimizer}{clipping}{mixed}"
    call = f"nbgpu.tune_step({_arguments(recording)}, {options})"
    to_fill = (
        " Fill in the lambda so that it returns your loss." if code.loss_fn == OWN_LOSS else ""
    )
    return (
        f"{offer} write {code.step} = {call} above the loop, and loss = {code.step}(batch) in "
        f"place of its forward pass, backward pass and update.{to_fill}"
    )


def _is_tunable(recording: Recording) -> bool:
    is_alone = recording.rank is None and sum(gpu.used for gpu in recording.gpus) < 2
    step = recording.step
    return step.code.is_tunable and step.tuned is None and is_alone and not recording.is_loaderless


def _arguments(recording: Recording) -> str:
    code = recording.step.code
    if code.owner == FASTAI:
        return code.model
    binding = max(recording.loaders, key=lambda note: note.training.batches).binding
    loader = binding.name if binding and not binding.is_call else "loader"
    return ", ".join(filter(None, (code.model, loader, code.loss_fn)))


def _mixed_precision(recording: Recording) -> str | None:
    step, dtype = recording.step, fast_half(recording)
    if not dtype or is_half(recording) or (step.tuned is None and step.precision != "float32"):
        return None
    if step.tuned is not None or _is_tunable(recording):
        whose = "it" if step.tuned is None else "tuning"
        return f"With mixed_precision=True {whose} also tries {dtype}, which changes training."
    trains = recording.saw_backward is not False
    return (
        f"Mixed precision uses this card's tensor cores, and changes "
        f"{'training' if trains else 'the results a little'}: "
        f"{switch_to(dtype, recording, trains=trains)}."
    )


def _compiling(recording: Recording) -> str | None:
    capability = min((gpu.capability or 0 for gpu in recording.gpus if gpu.used), default=0)
    if capability < thresholds.TRITON or recording.step.tuned is not None:
        return None
    if recording.step.code.owner == TRANSFORMERS:
        return 'TrainingArguments(torch_compile_mode="reduce-overhead") cuts the time in Python.'
    return 'torch.compile(model, mode="reduce-overhead") cuts the time in Python.'


def _larger_batch(recording: Recording) -> str:
    if recording.saw_backward is False:
        return "Use a larger batch to fill the GPU."
    if recording.is_loaderless or recording.step.code.owner not in (None, FASTAI):
        return "Use a larger batch to fill the GPU. That changes training."
    return (
        f"nbgpu.find_batch_size({_arguments(recording)}) finds a batch size that fills the GPU. A "
        "new batch size changes training. nbgpu.train_together trains several models at once."
    )
