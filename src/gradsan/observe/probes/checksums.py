"""Takes checksums of each rank's weights after the same numbers of updates. No rank waits or sends to another."""

from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradsan._torch import compiler, nodes, optimizers, replicas
from gradsan.model.probed import Checksums
from gradsan.model.ranks import RankLog, Sample, SharedWeight
from gradsan.observe.device import Answer
from gradsan.observe.graph.backward import Backward
from gradsan.observe.probes.base import Probe
from gradsan.observe.weights import fingerprints

_MOST_WEIGHTS = 256
_LONGEST_GAP = 150
_BASE, _DIGITS = 127, 3
"""A GPU's answer is below the base, so a checksum is sent digit by digit."""


class _Asked(NamedTuple):
    updates: int
    digits: list[list[Answer]]


@dataclass
class _Series:
    leaves: list[int]
    is_constant: list[Answer]
    updates: int = 0
    next_sample: int = 0
    asked: deque[_Asked] = field(default_factory=deque)


class ChecksumProbe(Probe):
    events = (Checksums,)
    subject = "the weights of the ranks"
    wants_step_begins = True

    def install(self, undo: ExitStack) -> None:
        self._undo: ExitStack | None = undo
        self._series: dict[int, _Series] = {}
        self._sizes: set[int] = set()
        self._stepped_at = -1
        self._exchanges_weights = False

    def after_walk(self, backward: Backward) -> None:
        """A program with one process pays for none of the hooks."""
        distributed = torch.distributed
        has_ranks = (
            distributed.is_available()
            and distributed.is_initialized()
            and distributed.get_world_size() > 1
        )
        if self._undo and has_ranks and self.recorder.sampler.threads.is_single:
            undo, self._undo = self._undo, None
            self._ranks = distributed.get_rank(), distributed.get_world_size()
            optimizers.observe(self, undo)
            for collective in ("allreduce", "broadcast"):
                replicas.observe_collective(collective, self.guarded(self._note_collective), undo)
            self.intercept(
                undo, [DistributedDataParallel], replicas.END_OF_JOIN, self._note_exchange
            )

    def optimizer_built(self, optimizer: Optimizer) -> None:
        pass

    def step_begins(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        self.guarded(self._sample)(optimizer)

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._stepped_at = self.history.begun

    def _note_collective(self, tensor: object) -> None:
        """Gradients are sent before an update, and weights after it. Either may have been copied into one tensor."""
        if (
            self._stepped_at == self.history.begun
            and isinstance(tensor, torch.Tensor)
            and self._sizes
        ):
            is_weight_like = tensor.numel() in self._sizes or tensor.numel() > max(self._sizes)
            if is_weight_like and not compiler.is_tracing():
                self._note_exchange()

    def _note_exchange(self, *call: object) -> None:
        if not self._exchanges_weights:
            self._exchanges_weights = True
            for number, series in self._series.items():
                self._send(number, series, [])

    def _sample(self, optimizer: Optimizer) -> None:
        number = self.recorder.optimizers.number(optimizer)
        if number not in self._series:
            self._series[number] = self._begin(optimizer)
        series = self._series[number]
        if series.updates == series.next_sample:
            series.next_sample += min(max(series.updates // 2, 1), _LONGEST_GAP)
            weights = {id(weight): weight for weight in optimizers.parameters_of(optimizer)}
            with nodes.unobserved():
                sums = [
                    fingerprints.checksum(weights[leaf]) if leaf in weights else None
                    for leaf in series.leaves
                ]
                digits = [_digits(checksum) for checksum in sums if checksum is not None]
            if digits and len(digits) == len(sums):
                series.asked.append(_Asked(series.updates, digits))
        series.updates += 1
        while series.asked and (checksums := _arrived(series.asked[0])):
            self._send(number, series, [Sample(series.asked.popleft().updates, checksums)])

    def _begin(self, optimizer: Optimizer) -> _Series:
        with nodes.unobserved():
            weights = [
                one
                for one in optimizers.parameters_of(optimizer)
                if one.requires_grad and _is_whole(one)
            ]
            self._sizes |= {one.numel() for one in weights} - {1}
            weights = weights[:: len(weights) // _MOST_WEIGHTS | 1]
            is_constant = [Answer(one.detach().min() == one.detach().max()) for one in weights]
        return _Series(list(map(id, weights)), is_constant)

    def _send(self, number: int, series: _Series, samples: list[Sample]) -> None:
        weights = []
        for position, (leaf, is_constant) in enumerate(
            zip(series.leaves, series.is_constant, strict=True)
        ):
            weight = SharedWeight(str(position), began_constant=is_constant.value is not False)
            if replica := next(
                (one for one in reversed(self.history.replicas) if leaf in one.names), None
            ):
                weight.key = weight.name = replica.names[leaf]
                weight.group = replica.group
            weights.append(weight)
        log = RankLog(
            *self._ranks, number, weights, samples, exchanges_weights=self._exchanges_weights
        )
        self.emit(Checksums(log, series.leaves))


def _is_whole(weight: torch.Tensor) -> bool:
    """A shard that says it is one is left out."""
    return nodes.has_plain_data(weight) and weight.is_floating_point() and weight.numel() > 0


def _digits(checksum: torch.Tensor) -> list[Answer]:
    number = checksum.long() % _BASE**_DIGITS
    return [Answer(number // _BASE**place % _BASE) for place in range(_DIGITS)]


def _arrived(asked: _Asked) -> list[int] | None:
    checksums = []
    for digits in asked.digits:
        checksum = 0
        for digit in digits:
            if digit.number is None:
                return None
            checksum = checksum * _BASE + digit.number
        checksums.append(checksum)
    return checksums
