"""The optimizers of a process, by number, and where parameters are made."""

import weakref
from types import FrameType

import torch
from torch.optim import Optimizer

from gradsan._torch.optimizers import parameters_of
from gradsan.model.events import OptimizerBuilt, ParameterMade
from gradsan.model.history import History
from gradsan.observe import stacks

_MOST_PARAMETERS = 100_000
_COPYING = (
    "__deepcopy__",
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_load_from_state_dict",
)
"""The functions of PyTorch that make a parameter from values that exist already."""


class Optimizers:
    def __init__(self, history: History) -> None:
        self.history = history
        self.numbers: dict[int, int] = {}
        """By id."""
        self._references: dict[int, weakref.ref[Optimizer]] = {}
        self._count = self._parameters_made = 0

    def number(self, optimizer: Optimizer) -> int:
        if (number := self.numbers.get(identity := id(optimizer))) is None:
            number = self.numbers[identity] = self._count
            self._count += 1
            self._references[number] = weakref.ref(optimizer, lambda _: self._forget(identity))
        return number

    def _forget(self, identity: int) -> None:
        self._references.pop(self.numbers.pop(identity), None)

    def note_group(self, optimizer: Optimizer, frame: FrameType) -> None:
        """The optimizer has just been given a group of parameters."""
        built = self.history.optimizers.setdefault(
            self.number(optimizer), OptimizerBuilt(stacks.users_stack(frame))
        )
        built.step, built.parameters_made = self.history.step, self._parameters_made

    def note_parameter(self, parameter: torch.Tensor, frame: FrameType) -> ParameterMade:
        if len(self.history.parameters) > _MOST_PARAMETERS:
            self.history.parameters.clear()
        stack, is_copy = stacks.users_stack(frame), frame.f_code.co_name in _COPYING
        made = ParameterMade(
            id(parameter), stack, self._parameters_made, self.history.step, is_copy
        )
        self.history.parameters[made.identity] = made
        self.history.explained.discard(made.identity)  # a dead tensor may have had this id
        self.history.ledger.forget(made.identity)
        self.history.replicas[:] = [
            one for one in self.history.replicas if made.identity not in one.names
        ]
        self._parameters_made += 1
        return made

    def living(self) -> dict[int, Optimizer]:
        found = [(number, reference()) for number, reference in list(self._references.items())]
        return {number: optimizer for number, optimizer in found if optimizer is not None}

    def held(self) -> dict[int, list[torch.Tensor]]:
        return {number: parameters_of(optimizer) for number, optimizer in self.living().items()}

    def parameters(self) -> dict[int, torch.Tensor]:
        """Those of all optimizers, by id."""
        found: dict[int, torch.Tensor] = {}
        for parameters in self.held().values():
            found.update(zip(map(id, parameters), parameters, strict=True))
        return found

    def owners(self) -> dict[int, frozenset[int]]:
        """The optimizers of each parameter, by its id."""
        found: dict[int, frozenset[int]] = {}
        for number, parameters in self.held().items():
            alone = frozenset({number})
            own = dict.fromkeys(map(id, parameters), alone)
            for shared in own.keys() & found.keys():
                own[shared] = found[shared] | alone
            found |= own
        return found
