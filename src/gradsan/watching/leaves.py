"""The leaves that backward passes have reached, and the optimizers that hold them."""

import weakref
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from gradsan._torch import nodes
from gradsan.model.graph import Leaf
from gradsan.watching import answers
from gradsan.watching.answers import Answer

_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum(tensor: torch.Tensor) -> torch.Tensor | None:
    """Changes with any bit of the values, also after writes that bump no version. It stays on the device."""
    if not nodes.has_plain_data(tensor) or tensor.is_complex():
        return None
    bits = _SAME_WIDTH[tensor.element_size()]
    return tensor.detach().view(bits).sum(dtype=bits)


class Fingerprint:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = weakref.ref(tensor)
        self.sum, self.version = checksum(tensor), nodes.version(tensor)

    def changed(self, *, wait: bool = False) -> Answer:
        """No, if that cannot be told. Only a finding that is about to be made is worth waiting for."""
        tensor = self.tensor()
        if tensor is None or self.sum is None or (now := checksum(tensor)) is None:
            return Answer(False)
        if now.device != self.sum.device:
            return Answer(True)
        if wait:
            answers.wait_for(now)
            return Answer(not torch.equal(now, self.sum))
        return Answer(now != self.sum)

    def was_written(self) -> bool:
        """What the version counter tells, with no word from the device."""
        return (tensor := self.tensor()) is not None and nodes.version(tensor) != self.version


@dataclass(slots=True)
class Tracked:
    tensor: weakref.ref[torch.Tensor]
    first_step: int
    version: int
    fingerprint: Fingerprint | None
    """Only for leaves outside every optimizer."""
    moved: bool = False
    asked: Answer | None = None


class Leaves:
    def __init__(self) -> None:
        self.tracked: dict[int, Tracked] = {}
        self.optimizers: dict[int, weakref.ref[Optimizer]] = {}
        self.numbers: dict[int, int] = {}
        self._count = 0
        self.built_in: dict[int, int] = {}
        """The step in which each optimizer got its latest parameters."""
        self.first_versions: dict[int, int] = {}
        """By id, those of the parameters when an optimizer got them."""

    def number(self, optimizer: Optimizer) -> int:
        if (number := self.numbers.get(identity := id(optimizer))) is None:
            number = self.numbers[identity] = self._count
            self._count += 1
            self.optimizers[number] = weakref.ref(optimizer, lambda _: self._forget(identity))
            self.built_in[number] = 0
        return number

    def _forget(self, identity: int) -> None:
        number = self.numbers.pop(identity)
        self.optimizers.pop(number, None)
        self.built_in.pop(number, None)

    def note_group(self, optimizer: Optimizer, step: int) -> int:
        """The optimizer has just been given a group of parameters."""
        number = self.number(optimizer)
        self.built_in[number] = step
        if len(self.first_versions) > 100_000:
            self.first_versions.clear()
        self.first_versions.update(
            {id(tensor): nodes.version(tensor) for tensor in optimizer.param_groups[-1]["params"]}
        )
        return number

    def living(self) -> dict[int, Optimizer]:
        found = [(number, reference()) for number, reference in list(self.optimizers.items())]
        return {number: optimizer for number, optimizer in found if optimizer is not None}

    def held(self) -> dict[int, list[torch.Tensor]]:
        """The parameters of each living optimizer."""
        return {
            number: [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for number, optimizer in self.living().items()
        }

    def owners(self) -> dict[int, frozenset[int]]:
        """The optimizers of each parameter, by its id."""
        found: dict[int, frozenset[int]] = {}
        for number, parameters in self.held().items():
            alone = frozenset({number})
            for parameter in parameters:
                found[id(parameter)] = found[id(parameter)] | alone if id(parameter) in found else alone
        return found

    def track(self, tensor: torch.Tensor, step: int, *, in_optimizer: bool) -> None:
        identity = id(tensor)
        if identity not in self.tracked:
            reference = weakref.ref(tensor, lambda _: self.tracked.pop(identity, None))
            fingerprint = None if in_optimizer else Fingerprint(tensor)
            self.tracked[identity] = Tracked(reference, step, nodes.version(tensor), fingerprint)

    def ask_moved(self, tensor: torch.Tensor) -> Answer:
        known = self.tracked[id(tensor)]
        if known.moved or nodes.version(tensor) != known.version:
            return Answer(True)
        known.asked = known.fingerprint.changed() if known.fingerprint else Answer(False)
        return known.asked

    def has_moved(self, tensor: torch.Tensor, *, wait: bool = False) -> bool:
        """Without `wait`, a write on a GPU that bumped no version counts once `ask_moved` has had its answer."""
        if (known := self.tracked.get(id(tensor))) is None:
            return False
        known.moved |= nodes.version(tensor) != known.version or bool(known.asked and known.asked.value)
        if not known.moved and known.fingerprint and (wait or not answers.is_remote(tensor)):
            known.moved = bool(known.fingerprint.changed(wait=True).value)
        return known.moved

    def describe(self, tensor: torch.Tensor, owners: dict[int, frozenset[int]], *, wait: bool) -> Leaf:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return Leaf(id(tensor), is_parameter, owners.get(id(tensor), frozenset()), self.has_moved(tensor, wait=wait))
