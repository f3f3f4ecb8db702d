"""Tells whether a tensor's values have changed, with no copy and no wait for its device."""

import sys

import torch

from gradsan._torch import nodes
from gradsan.observe import device
from gradsan.observe.device import NO, YES, Answer

_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FEW_BYTES = 8192
"""Up to here, hashing a copy of a tensor's memory is quicker than the ops of a checksum."""
_WIDE_EXPONENTS = (torch.bfloat16, torch.float32, torch.float64)
"""In these types, the high byte of an infinity or a NaN is 0x7F or 0xFF."""


def checksum(tensor: torch.Tensor) -> torch.Tensor | None:
    """It changes with any bit, also after a write that bumps no version. It stays on the device."""
    values = nodes.local_values(tensor)
    if values is None or values.is_complex() or values.is_neg():
        return None
    bits = _SAME_WIDTH[values.element_size()]
    integers = values.detach().view(bits)
    if not integers.numel():
        return None
    # The two biases of a softmax move by opposite amounts, which a plain sum would cancel.
    first = integers[(0,) * integers.ndim]
    return integers.sum(dtype=bits) + first


def total(tensor: torch.Tensor) -> torch.Tensor | None:
    """The sum of the values, which is finite only if they all are. It stays on the device."""
    values = nodes.local_values(tensor)
    if values is None or values.element_size() == 1:
        return None
    return values.detach().sum(dtype=torch.float32 if values.dtype is torch.float16 else None)


def is_surely_nonzero(tensor: torch.Tensor) -> bool:
    """False unless that is quick to see. The byte 0x80 may be the sign of a negative zero."""
    memory = _few_bytes(tensor)
    return memory is not None and bool(memory.lstrip(b"\x00\x80"))


def _few_bytes(tensor: torch.Tensor) -> bytes | None:
    return None if device.is_remote(tensor) else nodes.few_bytes_of(tensor, _FEW_BYTES)


class Fingerprint:
    __slots__ = ("dtype", "is_surely_finite", "sum", "version")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.dtype = dtype = tensor.dtype
        self.version = nodes.version(tensor)
        self.is_surely_finite = False
        self.sum: torch.Tensor | int | None
        """None if the values cannot be read."""
        memory = None if dtype.is_complex else _few_bytes(tensor)
        if memory is None:
            self.sum = checksum(tensor)
            return
        self.sum = hash(memory)
        if dtype in _WIDE_EXPONENTS:
            first = dtype.itemsize - 1 if sys.byteorder == "little" else 0
            high = memory[first :: dtype.itemsize]
            self.is_surely_finite = 0x7F not in high and 0xFF not in high

    def changed(self, tensor: torch.Tensor, *, wait: bool = False) -> Answer:
        return Fingerprint(tensor).differs_from(self, wait=wait)

    def is_comparable(self, other: "Fingerprint") -> bool:
        """A move to another device or dtype changes the checksum, and is no training."""
        if self.sum is None or other.sum is None or self.dtype is not other.dtype:
            return False
        if isinstance(self.sum, int) or isinstance(other.sum, int):
            return type(self.sum) is type(other.sum)
        return self.sum.device == other.sum.device

    def differs_from(self, earlier: "Fingerprint", *, wait: bool = False) -> Answer:
        """No, if that cannot be told."""
        now = self.sum
        then = earlier.sum
        if now is None or then is None:
            return NO
        if isinstance(now, int) or isinstance(then, int):
            is_same = type(now) is type(then) and now == then
            return NO if is_same else YES
        if now.device != then.device:
            return YES
        if wait:
            self.wait()
        return Answer(now != then, wait=wait)

    def wait(self) -> None:
        if isinstance(self.sum, torch.Tensor):
            device.wait_for(self.sum)
