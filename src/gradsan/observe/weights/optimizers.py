"""The optimizers of a process, by number, and where parameters are made."""

import weakref
from types import FrameType

import torch
from torch.optim import Optimizer

from gradsan._torch.optimizers import parameters_of
from gradsan.model import tables
from gradsan.model.events import OptimizerBuilt, ParameterMade
from gradsan.model.history import History
from gradsan.observe import stacks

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
        self._count = 0
        self._parameters_made = 0

    def number(self, optimizer: Optimizer) -> int:
        identity = id(optimizer)
        number = self.numbers.get(identity)
        if number is None:
            number = self._count
            self._count += 1
            self.numbers[identity] = number
            self._references[number] = weakref.ref(optimizer, lambda _: self._forget(identity))
        return number

    def _forget(self, identity: int) -> None:
        self._references.pop(self.numbers.pop(identity), None)

    def note_group(self, optimizer: Optimizer, frame: FrameType) -> None:
        """The optimizer has just been given a group of parameters."""
        if len(self.history.optimizers) > tables.MOST_TENSORS:
            self._forget_dead_optimizers()
        new = OptimizerBuilt(stacks.users_stack(frame))
        built = self.history.optimizers.setdefault(self.number(optimizer), new)
        built.step = self.history.step
        built.parameters_made = self._parameters_made

    def _forget_dead_optimizers(self) -> None:
        history = self.history
        for number in history.optimizers.keys() - set(self._references):
            del history.optimizers[number]
            history.stepping.discard(number)

    def note_parameter(self, parameter: torch.Tensor, frame: FrameType) -> ParameterMade:
        history = self.history
        tables.bound_by_tensor(history.parameters)
        self._forget_dead_leaf(id(parameter))
        made = ParameterMade(
            id(parameter),
            stacks.users_stack(frame),
            self._parameters_made,
            history.step,
            is_copy=frame.f_code.co_name in _COPYING,
        )
        history.parameters[made.identity] = made
        self._parameters_made += 1
        return made

    def _forget_dead_leaf(self, identity: int) -> None:
        """A new parameter may get the id of a tensor that has died."""
        history = self.history
        history.explained.discard(identity)
        history.ledger.forget(identity)
        history.replicas[:] = [
            replica for replica in history.replicas if identity not in replica.names
        ]

    def living(self) -> dict[int, Optimizer]:
        living = {}
        for number, reference in list(self._references.items()):
            optimizer = reference()
            if optimizer is not None:
                living[number] = optimizer
        return living

    def held(self) -> dict[int, list[torch.Tensor]]:
        return {number: parameters_of(optimizer) for number, optimizer in self.living().items()}

    def parameters(self) -> dict[int, torch.Tensor]:
        """The parameters of all optimizers, by id."""
        by_identity: dict[int, torch.Tensor] = {}
        for parameters in self.held().values():
            by_identity.update(zip(map(id, parameters), parameters, strict=True))
        return by_identity

    def owners(self) -> dict[int, frozenset[int]]:
        """The optimizers of each parameter, by its id."""
        owners: dict[int, frozenset[int]] = {}
        for number, parameters in self.held().items():
            this_one = frozenset({number})
            added = dict.fromkeys(map(id, parameters), this_one)
            for shared in added.keys() & owners.keys():
                added[shared] = owners[shared] | this_one
            owners |= added
        return owners
