"""Which leaves get gradients and do not move. On a GPU that is asked at one look and read at the next."""

from typing import TYPE_CHECKING

import torch

from gradsan._torch import nodes
from gradsan.watching.answers import Answer

if TYPE_CHECKING:
    from gradsan.watching.session import Session


class Idleness:
    def __init__(self, session: "Session") -> None:
        self.session = session
        self._asked: dict[tuple[int, int], tuple[Answer, Answer]] = {}
        """Whether it moved and whether it has a gradient, by id and first step, since ids are used again."""
        self._is_waiting = False
        self._ask_from = 0

    def among(self, leaves: list[torch.Tensor], step: int) -> list[torch.Tensor] | None:
        """None until all answers are in."""
        if step >= self._ask_from and not self._is_waiting:
            self._asked.clear()
        tracked = self.session.leaves.tracked
        keyed = {(id(leaf), tracked[id(leaf)].first_step): leaf for leaf in leaves if nodes.has_plain_data(leaf)}
        for key, leaf in keyed.items():
            if key not in self._asked and step >= self._ask_from:
                self._asked[key] = self._ask(leaf)
        if self._is_waiting or not self._have_arrived():
            self._is_waiting = True
            return None
        found = [(leaf, *self._asked.pop(key)) for key, leaf in keyed.items() if key in self._asked]
        idle = [leaf for leaf, moved, has_gradient in found if has_gradient.value and not moved.value]
        return [leaf for leaf in idle if not self.session.leaves.has_moved(leaf)]  # since it was asked

    def listen(self, step: int) -> None:
        if self._is_waiting and self._have_arrived():
            # The look that reads the answers must not ask again, or there would be no end of looks.
            self._is_waiting, self._ask_from = False, step + 4
            self.session.schedule.look_closely(step)

    def _have_arrived(self) -> bool:
        return all(answer.value is not None for pair in self._asked.values() for answer in pair)

    def _ask(self, leaf: torch.Tensor) -> tuple[Answer, Answer]:
        moved = self.session.leaves.ask_moved(leaf)
        if moved.value or not self.session.is_single_threaded:
            return moved, Answer(True)
        return moved, Answer(leaf.grad is not None and nodes.has_plain_data(leaf.grad) and leaf.grad.any())
