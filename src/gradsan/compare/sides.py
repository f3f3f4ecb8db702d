"""What can be compared: something that can be run again, or a recording of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from gradsan.model.recording import Orders, Recording

IsEnough = Callable[[Recording], bool]
"""Called after each update, to ask whether the run may stop."""


class Program(Protocol):
    @property
    def label(self) -> str: ...

    def record(self, orders: Orders, is_enough: IsEnough) -> Recording:
        """Raises NoRecording if the run fails, or makes no update."""


@dataclass
class Baseline:
    label: str
    recording: Recording


@dataclass
class NoRecording(Exception):
    """`reason` is a sentence about the program, without its subject."""

    reason: str
    output: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
