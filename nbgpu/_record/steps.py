"""How the steps are written, and the precision in which they run, as plain data."""

from dataclasses import dataclass, field

from nbgpu._user_code.step import StepCode


@dataclass
class StepNote:
    """What the rules need to know of the steps on one loader's batches."""

    code: StepCode = field(default_factory=StepCode)
    autocast: str | None = None  # its dtype on CUDA
    tuned: list[str] | None = None  # the options of `tune_step`, if the step is its own
    file: str | None = None  # the line that asks for bfloat16
    line: int | None = None
    source: str | None = None

    @property
    def precision(self) -> str | None:
        return self.autocast or self.code.weights
