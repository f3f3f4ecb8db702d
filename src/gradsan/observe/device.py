"""Asking a GPU a question without waiting for it."""

import os
import threading

import torch

from gradsan._torch import nodes

_UNANSWERED, _SLOTS = -1, 1024
_buffers: list[torch.Tensor] = []
"""Never freed: freeing pinned memory records an event on its stream, which would spoil a CUDA graph's capture."""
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
    """A truth value, or a number from 0 to 127, that a device may still be working out. The CPU's is there at once."""

    def __init__(self, flag: torch.Tensor | bool, *, wait: bool = False) -> None:
        self._slot = (
            _send(flag) if isinstance(flag, torch.Tensor) and is_remote(flag) and not wait else None
        )
        self._number = int(flag) if self._slot is None else None
        self._process = os.getpid()  # a forked child does not inherit pinned memory

    @property
    def value(self) -> bool | None:
        number = self.number
        return None if number is None else bool(number)

    @property
    def number(self) -> int | None:
        """None until it has arrived."""
        if self._slot is not None and self._process == os.getpid():
            with nodes.unobserved():
                if (found := int(self._slot)) != _UNANSWERED:
                    _free_slots.append(self._slot)
                    self._slot, self._number = None, found
        return self._number


YES, NO = Answer(True), Answer(False)


class Question:
    """One that is asked again and again. Its value is the latest answer that has arrived."""

    __slots__ = ("_unanswered", "value")

    def __init__(self) -> None:
        self.value: bool | None = None
        self._unanswered: tuple[Answer, ...] = ()

    def update(self, answer: Answer) -> bool | None:
        unanswered = []
        for one in (*self._unanswered, answer):
            if (value := one.value) is None:
                unanswered.append(one)
            else:
                self.value = value
                unanswered.clear()  # they are older, and must not replace it
        del unanswered[
            1:-1
        ]  # the oldest stays, or a device that is always behind would never be heard
        self._unanswered = tuple(unanswered)
        return self.value
