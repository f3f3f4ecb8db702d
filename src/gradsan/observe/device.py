"""Asking a GPU a question without waiting for it.

The answer is copied into a slot of pinned memory, behind the work that the GPU still has to do.
The slot says "unanswered" until then, and can be read at any time.
"""

import os
import threading
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

import torch

from gradsan._torch import hiding

T = TypeVar("T")
ANSWER_STEPS = 4
"""How long a GPU is given before its answers are looked for again."""
_UNANSWERED = -1
_SLOTS = 1024
_buffers: list[torch.Tensor] = []
"""Never freed: freeing pinned memory records an event, which spoils a CUDA graph's capture."""
_free_slots: list[torch.Tensor] = []
_lock = threading.Lock()


def is_remote(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def wait_for(tensor: torch.Tensor | None) -> None:
    """For all streams, since what is compared may have been computed on two."""
    if tensor is not None and tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)


def _send(flag: torch.Tensor) -> torch.Tensor:
    with _lock, torch.inference_mode(False):
        if not _free_slots:
            _buffers.append(torch.empty(_SLOTS, dtype=torch.int8, device="cpu", pin_memory=True))
            _free_slots.extend(_buffers[-1].unbind())
        slot = _free_slots.pop().fill_(_UNANSWERED)
    return slot.copy_(flag.reshape(()).to(torch.int8), non_blocking=True)


class Answer:
    """A truth value, or a number from 0 to 127, that a GPU may still be working out."""

    def __init__(self, flag: torch.Tensor | bool, *, wait: bool = False) -> None:
        self._slot: torch.Tensor | None = None
        self._number: int | None = None
        if isinstance(flag, torch.Tensor) and is_remote(flag) and not wait:
            self._slot = _send(flag)
        else:
            self._number = int(flag)
        self._process = os.getpid()  # a forked child does not inherit pinned memory

    @property
    def value(self) -> bool | None:
        number = self.number
        return None if number is None else bool(number)

    @property
    def number(self) -> int | None:
        """None until it has arrived."""
        if self._slot is not None and self._process == os.getpid():
            with hiding.unobserved():
                number = int(self._slot)
            if number != _UNANSWERED:
                _free_slots.append(self._slot)
                self._slot = None
                self._number = number
        return self._number


YES = Answer(True)
NO = Answer(False)


class Question:
    """One that is asked again and again. Its value is the latest answer that has arrived."""

    __slots__ = ("_unanswered", "value")

    def __init__(self) -> None:
        self.value: bool | None = None
        self._unanswered: tuple[Answer, ...] = ()

    def update(self, newest: Answer) -> bool | None:
        unanswered = []
        for answer in (*self._unanswered, newest):
            value = answer.value
            if value is None:
                unanswered.append(answer)
            else:
                self.value = value
                unanswered.clear()  # they are older, and must not replace it
        # The oldest stays, or a device that is always behind would never be heard.
        del unanswered[1:-1]
        self._unanswered = tuple(unanswered)
        return self.value


class AwaitingAnswers(Generic[T]):
    """Things that count only if a device answers yes. They come out in the order of asking."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Answer, T]] = deque()

    def add(self, answer: Answer, item: T) -> None:
        self._waiting.append((answer, item))

    def clear(self) -> None:
        self._waiting.clear()

    def confirmed(self) -> Iterator[T]:
        """Takes out those that have been answered, and gives the ones whose answer is yes."""
        while self._waiting:
            answer, item = self._waiting[0]
            is_confirmed = answer.value
            if is_confirmed is None:
                return
            self._waiting.popleft()
            if is_confirmed:
                yield item
