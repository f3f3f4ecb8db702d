"""Moves each weight a little, once. How far the gradients then move is what rounding can do to this program."""

from collections.abc import Iterable

import torch

from gradsan._torch import nodes

_PERIOD = 65_521
"""A prime. The same random factors are used again and again, so no tensor as large as a weight is made."""


class Perturber:
    def __init__(self, amount: float) -> None:
        self._amount = amount
        self._done: dict[int, tuple[torch.Tensor, object]] = {}
        """By id: the weight, which keeps its id taken, and the state that it was in."""
        self.may_repeat = True
        """Until the first backward call, a weight may still be initialised, loaded or cast, which undoes this."""

    def perturb(self, weights: Iterable[torch.Tensor]) -> None:
        for weight in weights:
            values = None if torch.nn.parameter.is_lazy(weight) else nodes.local_values(weight)
            if values is None or not values.is_floating_point() or values.element_size() == 1:
                continue
            state = nodes.version(weight), values.data_ptr(), values.dtype
            known = self._done.get(id(weight))
            if known is None or (self.may_repeat and known[1] != state):
                self._done[id(weight)] = weight, state
                self._scale(
                    values.data
                )  # through .data, so that a graph that has saved it still runs

    def _scale(self, values: torch.Tensor) -> None:
        """Its factors depend only on its size, so that copies on other ranks stay equal."""
        generator = torch.Generator().manual_seed(values.numel())
        noise = torch.randn(
            min(values.numel(), _PERIOD), generator=generator, dtype=torch.float32, device="cpu"
        )
        factors = (1 + self._amount * noise).to(values.device)
        in_memory_order = values.permute(
            sorted(range(values.ndim), key=values.stride, reverse=True)
        )
        if in_memory_order.is_contiguous():
            for chunk in in_memory_order.view(-1).split(_PERIOD):
                chunk.copy_(chunk * factors[: len(chunk)])
