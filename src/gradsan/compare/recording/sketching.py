"""Random projections of tensors, the same on every machine and with every version of PyTorch.

The values are laid out in rows of a prime width, which no layer's shape lines up with. The rows are
added up with a few sets of random signs, and each of those sums is projected down. A baseline
depends on every constant here.
"""

import math
from functools import cache, lru_cache

import torch

from gradsan.model.recording import SKETCH_SIZE, Sketch

_WIDTH = 1021
_ROW_SUMS = 4
_ROWS_AT_ONCE = 256
"""Only so many are held in float64, which keeps both memory and rounding out of the way."""


def sketch(tensor: torch.Tensor) -> Sketch:
    values = real_values(tensor)
    device = _place_for_float64(values.device)
    row_sums = torch.zeros(_ROW_SUMS, _WIDTH, dtype=torch.float64, device=device)
    for number, chunk in enumerate(values.split(_ROWS_AT_ONCE * _WIDTH)):
        rows = chunk.to(row_sums.device).double()
        missing = -len(rows) % _WIDTH
        if missing:
            rows = torch.cat([rows, rows.new_zeros(missing)])
        rows = rows.view(len(rows) // _WIDTH, _WIDTH)
        row_sums.addmm_(_row_signs(number, rows.device)[:, : len(rows)], rows)
    projected = torch.bmm(_column_signs(), row_sums.cpu().unsqueeze(2)) / math.sqrt(SKETCH_SIZE)
    return projected.flatten().tolist()


def real_values(tensor: torch.Tensor) -> torch.Tensor:
    """All values in one dimension, with two for each complex number."""
    values = tensor.detach()
    if values.layout is not torch.strided:
        values = values.to_dense()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return values.reshape(-1)


def sums(tensor: torch.Tensor, *, without_masks: bool = False) -> torch.Tensor:
    """The sums of the values, of their magnitudes and of their squares, left on the device."""
    values = real_values(tensor)
    totals = torch.zeros(3, dtype=torch.float64, device=_place_for_float64(values.device))
    for chunk in values.split(_ROWS_AT_ONCE * _WIDTH):
        exact = chunk.to(totals.device).double()
        if without_masks:  # a masked score such as -1e9 would drown all others
            exact = torch.nn.functional.threshold(exact, -9e3, 0.0)
        totals += torch.stack([exact.sum(), exact.abs().sum(), exact.dot(exact)])
    return totals


def squares(tensor: torch.Tensor) -> float:
    chunks = (chunk.float() for chunk in real_values(tensor).split(_ROWS_AT_ONCE * _WIDTH))
    return sum(float(chunk.dot(chunk)) for chunk in chunks)


def _place_for_float64(device: torch.device) -> torch.device:
    return device if device.type == "cuda" else torch.device("cpu")


@lru_cache(maxsize=4096)
def _row_signs(chunk: int, device: torch.device) -> torch.Tensor:
    count = _ROW_SUMS * _ROWS_AT_ONCE
    signs = _signs(SKETCH_SIZE * _WIDTH + chunk * count, count)
    return signs.view(_ROW_SUMS, _ROWS_AT_ONCE).to(device)


@cache
def _column_signs() -> torch.Tensor:
    return _signs(0, SKETCH_SIZE * _WIDTH).view(_ROW_SUMS, SKETCH_SIZE // _ROW_SUMS, _WIDTH)


def _signs(first: int, count: int) -> torch.Tensor:
    """Hashes each position, since the numbers of PyTorch's generators change between versions."""
    bits = torch.arange(first, first + count, device="cpu")
    for _ in range(3):
        bits = ((bits >> 16) ^ bits) * 0x45D9F3B & 0xFFFFFFFF
    return (bits >> 31).double() * 2 - 1
