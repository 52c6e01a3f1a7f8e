"""A recipe as plain PyTorch, for the user to read or to copy."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from nbgpu._batches import Structure, flatten
from nbgpu._steps.borrowing import weights_of
from nbgpu._steps.tuning import recipe as recipes
from nbgpu._steps.tuning.recipe import Recipe
from nbgpu._steps.tuning.step import Job
from nbgpu._steps.tuning.trimming import MOST_WIDTHS

_REPLAYED = """\
graphs, seen = {{}}, collections.Counter()

def replayed(batch):
    # A graph repeats its kernels on the same memory, and runs none of your Python. So call
    # graphs.clear() whenever you change the model, its mode, what is frozen, or a setting.
    shapes = tuple(x.shape for x in {tensors})
    seen[shapes] += 1
    if seen[shapes] <= 2:  # to warm up
        return forward_backward(batch)
    if shapes not in graphs:  # no older loss may be alive here, unless it is detached
        graph, static = torch.cuda.CUDAGraph(), {cloned}
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            loss = forward_backward(static)
        graphs[shapes] = graph, static, loss, {{w: w.grad for w in {weights}}}
    graph, static, loss, gradients = graphs[shapes]
    for x, new in zip({static_tensors}, {tensors}):
        x.copy_(new)
    graph.replay()
    for weight, gradient in gradients.items():
        weight.grad = gradient
    return loss.clone()
"""


def plain_code(job: Job, recipe: Recipe, batch: Any) -> str:
    """Source that defines `step(batch)`, given `torch`, `model`, `loss_fn` and `optimizer`."""
    form, update = BatchCode(batch), _update(job, recipe)
    preparing, passes = _preparing(job, recipe, form), _passes(job, recipe)
    if recipes.GRAPHS in recipe:
        tensors, static_tensors = form.tensors("batch"), form.tensors("static")
        names = {"cloned": form.each("x.clone()"), "weights": _weights(job)}
        parts = [
            _function("forward_backward", [*passes, "return loss.detach()"]),
            _REPLAYED.format(tensors=tensors, static_tensors=static_tensors, **names),
            _function("step", [*preparing, "loss = replayed(batch)", *update, "return loss"]),
        ]
    else:
        parts = [_function("step", [*preparing, *passes, *update, "return loss.detach()"])]
    setting_up = [*_setting_up(job, recipe, "\n".join(parts))]
    return "\n".join([*setting_up, *[""] * bool(setting_up), *parts])


class BatchCode:
    """Source that works on batches like this one, which is named `batch`."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch
        self._leaves, self._structure = flatten(batch)
        is_flat = self._structure is not None and not any(self._structure.children)
        self._is_plain = is_flat and all(isinstance(leaf, torch.Tensor) for leaf in self._leaves)

    def each(self, expression: str) -> str:
        """The batch, with this expression in place of each tensor `x`."""
        if self._is_plain and isinstance(self._batch, Mapping):
            return f"{{key: {expression} for key, x in batch.items()}}"
        if self._is_plain and type(self._batch) in (list, tuple):
            return f"[{expression} for x in batch]"
        if self._structure is None:
            return re.sub(r"\bx\b", "batch", expression)
        tree = "dict(batch)" if isinstance(self._batch, Mapping) else "batch"
        return f"pytree.tree_map_only(torch.Tensor, lambda x: {expression}, {tree})"

    def tensors(self, name: str) -> str:
        if self._is_plain and isinstance(self._batch, Mapping | list | tuple):
            return f"{name}.values()" if isinstance(self._batch, Mapping) else name
        return f"filter(torch.is_tensor, pytree.tree_leaves({name}))"

    def trimming(self, recipe: Recipe) -> list[str]:
        assert recipe.trimming
        fields = [*_paths(self._structure, "batch")]
        marks = (
            f"({fields[place]} != {pad!r}){'.any(2)' * (self._leaves[place].ndim == 3)}"
            for place, pad in recipe.trimming.pads.items()
        )
        lines = [f"real = {' | '.join(marks)}", "width = int(real.any(0).nonzero().max()) + 1"]
        lines += [f"width = max(width, int({fields[p]}.max()))" for p in recipe.trimming.lengths]
        if recipes.GRAPHS in recipe:
            lines += [f"width += -width % -(-real.shape[1] // {MOST_WIDTHS})  # for fewer graphs"]
        cut = self.each("x[:, :width].contiguous() if x.shape[:2] == real.shape else x")
        return [*lines, f"batch = {cut}"]


def _paths(structure: Structure, start: str) -> Iterator[str]:
    """The source of each leaf."""
    if structure is None:
        yield start
        return
    is_record = structure.keys is not None and not issubclass(structure.kind, Mapping)
    keys = structure.keys or range(len(structure.children))
    for key, child in zip(keys, structure.children, strict=True):
        yield from _paths(child, f"{start}.{key}" if is_record else f"{start}[{key!r}]")


def _function(name: str, body: list[str]) -> str:
    return "\n    ".join([f"def {name}(batch):", *body]) + "\n"


def _setting_up(job: Job, recipe: Recipe, functions: str) -> Iterator[str]:
    if recipes.GRAPHS in recipe:
        yield "import collections"
    if "pytree." in functions:
        yield "import torch.utils._pytree as pytree"
    if recipes.GRAPHS in recipe and job.device.index:
        yield f"torch.cuda.set_device({job.device.index})"
    if recipes.BENCHMARK in recipe:
        yield "torch.backends.cudnn.benchmark = True  # before any convolution has run"
    if recipes.CHANNELS_LAST in recipe:
        yield "model.to(memory_format=torch.channels_last)"
    for kernels in (recipes.FUSED, recipes.FOREACH):
        if kernels in recipe:
            yield f"# Build the optimizer as {type(job.optimizer).__name__}(..., {kernels}=True)."
    if recipes.COMPILE in recipe:
        yield 'model.compile(options={"fallback_random": True})'
    if recipe.scales_loss:
        yield f'scaler = torch.amp.GradScaler("{job.device.type}")'


def _weights(job: Job) -> str:
    """The source for the weights that are trained."""
    trained = {*map(id, weights_of(job.optimizer))}
    own = {id(weight) for weight in job.model.parameters() if weight.requires_grad}
    if job.optimizer is None or own <= trained <= {*map(id, job.model.parameters())}:
        return "model.parameters()"
    return '[w for group in optimizer.param_groups for w in group["params"]]'


def _preparing(job: Job, recipe: Recipe, form: BatchCode) -> list[str]:
    lines = form.trimming(recipe) if recipes.TRIM in recipe else []
    if job.device.type != "cpu":
        lines.append("batch = " + form.each(f'x.to("{job.device}", non_blocking=True)'))
    if recipes.CHANNELS_LAST in recipe:
        images = "x.to(memory_format=torch.channels_last) if x.ndim == 4 else x"
        lines.append(f"batch = {form.each(images)}")
    return lines


def _passes(job: Job, recipe: Recipe) -> list[str]:
    lines = [f"loss = {job.loss.source}"]
    if recipes.MIXED in recipe:
        uncached = ", cache_enabled=False" * (recipes.GRAPHS in recipe)
        autocast = f'with torch.autocast("{job.device.type}", {recipe.half}{uncached}):'
        lines = [autocast, f"    {lines[0]}"]
    zeroing = "model.zero_grad()" if job.optimizer is None else "optimizer.zero_grad()"
    backward = "scaler.scale(loss).backward()" if recipe.scales_loss else "loss.backward()"
    return [zeroing, *lines, backward]


def _update(job: Job, recipe: Recipe) -> list[str]:
    if job.optimizer is None:
        return []
    scaled = ["scaler.step(optimizer)", "scaler.update()"]
    lines = scaled if recipe.scales_loss else ["optimizer.step()"]
    if job.max_grad_norm is not None:
        clipping = f"torch.nn.utils.clip_grad_norm_({_weights(job)}, {job.max_grad_norm})"
        lines[:0] = [*["scaler.unscale_(optimizer)"] * recipe.scales_loss, clipping]
    return lines
