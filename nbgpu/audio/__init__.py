"""Clips of long recordings, and spectrograms for a whole batch."""

from nbgpu.audio._clips import Clips
from nbgpu.audio._decoding import read_clip
from nbgpu.audio._mel import LogMel

__all__ = ["Clips", "LogMel", "read_clip"]
