"""Mel spectrograms in decibels, for a whole batch where it lies.

Written on `torch.stft`, because torchaudio cannot be imported beside another CUDA's torch.
"""

import math
from typing import Any, Literal

import numpy as np
import torch

from nbgpu._batches import flatten, unflatten
from nbgpu._compact import OnDevice
from nbgpu._errors import NbgpuError
from nbgpu.audio._checks import as_count, as_number, one_of

Hertz = np.ndarray[Any, Any]

_SILENCE = 1e-10  # both libraries' floor: -100 dB
# Slaney's mel scale is linear up to a knee, and logarithmic above.
_KNEE_HZ, _KNEE_MELS, _LOG_STEP = 1000.0, 15.0, math.log(6.4) / 27


class LogMel(torch.nn.Module):
    """Turns waveforms `(..., frames)` into float32 decibels `(..., n_mels, steps)`.

    Given a batch such as `(clips, labels)`, it replaces the first field, so it serves as a
    `batch_transform` as well as a layer. Each waveform's result is independent of the others.

    Args:
        sample_rate: Of the waveforms, in Hz.
        preset: Whose conventions and defaults to follow: "torchaudio" (`MelSpectrogram`, then
            `AmplitudeToDB`) or "librosa" (`melspectrogram`, then `power_to_db`).
        n_fft: By default 400 for torchaudio and 2,048 for librosa.
        hop_length: By default half a window for torchaudio and 512 for librosa.
        win_length: Of the Hann window. By default `n_fft`.
        n_mels: The number of bands.
        f_min: The lowest band's lower edge, in Hz.
        f_max: The highest band's upper edge. By default half the sample rate.
        top_db: Raise what is more than this far below a spectrogram's own peak. By default
            None (off) for torchaudio and 80 for librosa.
    """

    def __init__(
        self,
        sample_rate: int,
        *,
        preset: Literal["torchaudio", "librosa"] = "torchaudio",
        n_fft: int | None = None,
        hop_length: int | None = None,
        win_length: int | None = None,
        n_mels: int = 128,
        f_min: float = 0.0,
        f_max: float | None = None,
        top_db: float | Literal["preset"] | None = "preset",
    ) -> None:
        super().__init__()
        librosa = one_of("preset", preset, "torchaudio", "librosa") == "librosa"
        rate, n_mels = as_count("sample_rate", sample_rate), as_count("n_mels", n_mels)
        self._n_fft = _count_or("n_fft", n_fft, 2048 if librosa else 400)
        width = _count_or("win_length", win_length, self._n_fft)
        self._hop = _count_or("hop_length", hop_length, 512 if librosa else width // 2)
        self._pad_mode = "constant" if librosa else "reflect"
        if top_db == "preset":
            top_db = 80.0 if librosa else None
        self._top_db = (
            None if top_db is None else as_number("top_db", top_db, "a number of decibels")
        )
        low = as_number("f_min", f_min, "a frequency in Hz")
        high = rate / 2 if f_max is None else as_number("f_max", f_max, "a frequency in Hz")
        if width > self._n_fft:
            raise NbgpuError(f"win_length is {width}. Pass at most n_fft, {self._n_fft}.")
        if low >= high:
            raise NbgpuError(f"f_min is {low:g} Hz. Pass less than f_max, {high:g} Hz.")
        edges = (_slaney_edges if librosa else _htk_edges)(low, high, n_mels + 2)
        # Not buffers: they follow the input's device, and `model.half()` must not round them.
        self._window = OnDevice(torch.hann_window(width, dtype=torch.float32, device="cpu"))
        self._filters = OnDevice(_filters(edges, self._n_fft, rate, equal_area=librosa))
        self._summary = f"{rate}, {preset=}, n_fft={self._n_fft}, hop_length={self._hop}, {n_mels=}"

    def extra_repr(self) -> str:
        return self._summary

    def forward(self, batch: Any) -> Any:
        leaves, structure = flatten(batch)
        spectrograms = self._spectrograms(self._checked(leaves[0] if leaves else batch))
        return unflatten(structure, iter([spectrograms, *leaves[1:]]))

    def _spectrograms(self, waves: torch.Tensor) -> torch.Tensor:
        device, window = waves.device, self._window(waves.device)
        with torch.autocast(device.type, enabled=False):  # powers span more than float16 does
            spectra = torch.stft(
                waves.reshape(-1, waves.shape[-1]).float(),
                self._n_fft,
                self._hop,
                len(window),
                window,
                pad_mode=self._pad_mode,
                return_complex=True,
            )
            power = spectra.real.square() + spectra.imag.square()
            decibels = 10 * (self._filters(device) @ power).clamp(min=_SILENCE).log10()
        if self._top_db is not None:
            decibels = decibels.maximum(decibels.amax((1, 2), keepdim=True) - self._top_db)
        return decibels.reshape(*waves.shape[:-1], *decibels.shape[1:])

    def _checked(self, waves: Any) -> torch.Tensor:
        waves = torch.from_numpy(waves.copy()) if isinstance(waves, np.ndarray) else waves
        if not (isinstance(waves, torch.Tensor) and waves.is_floating_point() and waves.ndim):
            raise NbgpuError(
                f"LogMel was given {getattr(waves, 'dtype', type(waves).__name__)}. Pass "
                "waveforms as a tensor of floats from -1 to 1, or a batch that starts with them."
            )
        least = self._n_fft // 2 + 1 if self._pad_mode == "reflect" else 1
        if waves.shape[-1] < least or not waves.numel():
            raise NbgpuError(
                f"Waveforms of shape {tuple(waves.shape)} are too short. Put time on the last "
                f"axis, and pad it to at least {least} frames."
            )
        return waves


def _count_or(name: str, value: int | None, default: int) -> int:
    return as_count(name, default if value is None else value)


def _htk_edges(low: float, high: float, count: int) -> Hertz:
    return np.geomspace(700 + low, 700 + high, count) - 700


def _slaney_edges(low: float, high: float, count: int) -> Hertz:
    def to_mels(hz: float) -> float:
        ratio = hz / _KNEE_HZ
        return _KNEE_MELS * ratio if ratio < 1 else _KNEE_MELS + math.log(ratio) / _LOG_STEP

    mels = np.linspace(to_mels(low), to_mels(high), count)
    above = np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    return _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above)


def _filters(edges: Hertz, n_fft: int, rate: int, *, equal_area: bool) -> torch.Tensor:
    """One triangle for each band, over the bins of the transform."""
    # For an odd n_fft the bins stop short of the top; torchaudio spreads them to it all the same.
    top = rate * (n_fft // 2) / n_fft if equal_area else rate // 2
    bins = np.linspace(0, top, n_fft // 2 + 1)
    left, peak, right = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    triangles = np.minimum((bins - left) / (peak - left), (right - bins) / (right - peak)).clip(0)
    return torch.from_numpy(triangles * 2 / (right - left) if equal_area else triangles).float()
