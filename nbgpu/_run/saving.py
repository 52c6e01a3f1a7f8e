"""Saved runs. The format is described in docs/formats.md."""

import dataclasses
import json
import math
import os
import types
import typing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nbgpu._errors import NbgpuError
from nbgpu._explain import Finding
from nbgpu._record.recording import Recording

FORMAT, VERSION = "nbgpu-run", 1
_MAX_BYTES = 50_000_000  # a real run takes well under a megabyte


def to_json(recording: Recording, findings: list[Finding], indent: int | None = 1) -> str:
    # Findings are kept, not derived again, so that a later release shows the same verdict.
    content = {"recording": asdict(recording), "findings": [asdict(each) for each in findings]}
    return json.dumps({"format": FORMAT, "version": VERSION, **content}, indent=indent) + "\n"


def read(path: Path) -> tuple[Recording, list[Finding]]:
    way_out = "load_run reads the files that Run.save('name.json') writes."
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise NbgpuError(f"{path} is too large to be a saved run. {way_out}")
        data = path.read_bytes()
    except OSError as error:
        raise NbgpuError(f"Cannot read {path}: {error.strerror}. {way_out}") from None
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        problem = f"is damaged ({error})" if FORMAT.encode() in data[:100] else "is not JSON"
        raise NbgpuError(f"{path} {problem}. {way_out}") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise NbgpuError(f"{path} is not a run that nbgpu saved. {way_out}")
    try:
        if (version := rebuild(int, content.get("version"), "version")) > VERSION:
            raise NbgpuError(
                f"{path} has format version {version}, and this nbgpu reads up to {VERSION}. "
                "Upgrade nbgpu."
            )
        return (
            rebuild(Recording, content.get("recording"), "recording"),
            rebuild(list[Finding], content.get("findings"), "findings"),
        )
    except ValueError as error:
        raise NbgpuError(f"{path} is damaged: {error}. Save the run again.") from None


def write(path: Path, text: str) -> None:
    """Writes a file whole or not at all, so that an interrupt cannot damage an earlier one."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise NbgpuError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


def rebuild(kind: Any, value: Any, where: str) -> Any:
    """Checks JSON's `value` and makes a `kind` of it. The ValueError names what is wrong."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:  # only ever `something | None`
        return None if value is None else rebuild(arguments[0], value, where)
    if origin is list and isinstance(value, list):
        return [rebuild(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: rebuild(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        # Fields that a file lacks take their defaults, and those from a later release are skipped.
        hints = typing.get_type_hints(kind)
        fields = {n: rebuild(hints[n], value[n], f"{where}.{n}") for n in hints if n in value}
        try:
            return kind(**fields)
        except TypeError:
            raise ValueError(f"{where} is incomplete") from None
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return value
    if kind is not float and type(value) is kind:
        return value
    raise ValueError(f"{where} holds {value!r:.40}")
