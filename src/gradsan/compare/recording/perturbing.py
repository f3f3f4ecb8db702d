"""Moves each weight a little, once. How far the gradients then move shows what rounding can do."""

from collections.abc import Iterable

import torch

from gradsan._torch import tensor_info

_PERIOD = 65_521
"""A prime. The random factors repeat, so that no tensor as large as a weight is made."""


class Perturber:
    def __init__(self, amount: float) -> None:
        self._amount = amount
        self._done: dict[int, tuple[torch.Tensor, object]] = {}
        """By id: the weight, which keeps its id taken, and the state that it was in."""
        self.may_repeat = True
        """Until the first backward call, initialising, loading or casting may undo the move."""

    def perturb(self, weights: Iterable[torch.Tensor]) -> None:
        for weight in weights:
            if torch.nn.parameter.is_lazy(weight):
                continue
            values = tensor_info.local_values(weight)
            if values is None or not values.is_floating_point() or values.element_size() == 1:
                continue
            state = tensor_info.version(weight), values.data_ptr(), values.dtype
            known = self._done.get(id(weight))
            if known is None or (self.may_repeat and known[1] != state):
                self._done[id(weight)] = weight, state
                # Through .data, so that a graph that has saved the weight still runs.
                self._scale(values.data)

    def _scale(self, values: torch.Tensor) -> None:
        """Its factors depend only on its size, so that copies on other ranks stay equal."""
        generator = torch.Generator().manual_seed(values.numel())
        size = min(values.numel(), _PERIOD)
        noise = torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")
        factors = (1 + self._amount * noise).to(values.device)
        by_stride = sorted(range(values.ndim), key=values.stride, reverse=True)
        in_memory_order = values.permute(by_stride)
        if in_memory_order.is_contiguous():
            for chunk in in_memory_order.view(-1).split(_PERIOD):
                chunk.copy_(chunk * factors[: len(chunk)])
