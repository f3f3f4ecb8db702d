"""Takes checksums of each rank's weights after the same numbers of updates.

The launcher compares them, so no rank waits for another or sends to it.
"""

from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradsan._torch import compiler, hiding, optimizers, replicas, tensor_info
from gradsan.model.probed import Checksums
from gradsan.model.ranks import RankLog, Sample, SharedWeight
from gradsan.observe.device import Answer
from gradsan.observe.graph.backward import Backward
from gradsan.observe.probes.base import Probe
from gradsan.observe.weights import fingerprints

_MOST_WEIGHTS = 256
_LONGEST_GAP = 150
_DIGITS = 3
_BASE = 127
"""A GPU's answer is below the base, so a checksum is sent digit by digit."""


class _Asked(NamedTuple):
    updates: int
    digits: list[list[Answer]]


@dataclass
class _Series:
    leaves: list[int]
    is_constant: list[Answer]
    hardware: list[str]
    updates: int = 0
    next_sample: int = 0
    asked: deque[_Asked] = field(default_factory=deque)


class ChecksumProbe(Probe):
    events = (Checksums,)
    subject = "the weights of the ranks"
    wants_step_begins = True

    def install(self, undo: ExitStack) -> None:
        self._undo = undo
        self._is_watching = False
        self._series: dict[int, _Series] = {}
        self._sizes: set[int] = set()
        self._stepped_at = -1
        self._exchanges_weights = False

    def after_walk(self, backward: Backward) -> None:
        """A program with one process pays for none of the hooks."""
        if self._is_watching or not _has_several_ranks():
            return
        if not self.recorder.sampler.threads.is_single:
            return
        self._is_watching = True
        self._ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        undo = self._undo
        optimizers.observe(self, undo)
        for collective in ("allreduce", "broadcast"):
            replicas.observe_collective(collective, self.guarded(self._note_collective), undo)
        self.intercept(undo, [DistributedDataParallel], replicas.END_OF_JOIN, self._note_exchange)

    def optimizer_built(self, optimizer: Optimizer) -> None:
        pass

    def step_begins(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        self.guarded(self._sample)(optimizer)

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._stepped_at = self.history.begun

    def _note_collective(self, tensor: object) -> None:
        """Gradients are sent before an update, and weights after it, perhaps in one flat tensor."""
        follows_update = self._stepped_at == self.history.begun
        if not follows_update or not isinstance(tensor, torch.Tensor) or not self._sizes:
            return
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
            _ask_for_checksums(optimizer, series)
        series.updates += 1
        while series.asked:
            checksums = _arrived(series.asked[0])
            if not checksums:
                break
            self._send(number, series, [Sample(series.asked.popleft().updates, checksums)])

    def _begin(self, optimizer: Optimizer) -> _Series:
        with hiding.unobserved():
            weights = list(filter(_is_compared, optimizers.parameters_of(optimizer)))
            self._sizes |= {weight.numel() for weight in weights} - {1}
            weights = weights[:: len(weights) // _MOST_WEIGHTS | 1]
            is_constant = list(map(_is_constant, weights))
            hardware = [_hardware(weight.device) for weight in weights]
        return _Series(list(map(id, weights)), is_constant, hardware)

    def _send(self, number: int, series: _Series, samples: list[Sample]) -> None:
        weights = [self._describe(series, position) for position in range(len(series.leaves))]
        log = RankLog(
            *self._ranks, number, weights, samples, exchanges_weights=self._exchanges_weights
        )
        self.emit(Checksums(log, series.leaves))

    def _describe(self, series: _Series, position: int) -> SharedWeight:
        leaf = series.leaves[position]
        may_be_constant = series.is_constant[position].value is not False
        weight = SharedWeight(str(position), began_constant=may_be_constant)
        weight.hardware = series.hardware[position]
        for replica in reversed(self.history.replicas):
            if leaf in replica.names:
                weight.key = weight.name = replica.names[leaf]
                weight.group = replica.group
                break
        return weight


def _has_several_ranks() -> bool:
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return False
    return distributed.get_world_size() > 1


def _ask_for_checksums(optimizer: Optimizer, series: _Series) -> None:
    """Of all the weights of the series, or else of none."""
    weights = {id(weight): weight for weight in optimizers.parameters_of(optimizer)}
    digits = []
    with hiding.unobserved():
        for leaf in series.leaves:
            checksum = fingerprints.checksum(weights[leaf]) if leaf in weights else None
            if checksum is None:
                return
            digits.append(_digits(checksum))
    if digits:
        series.asked.append(_Asked(series.updates, digits))


def _is_constant(weight: torch.Tensor) -> Answer:
    """Weights that start as all zeros or ones are equal on all ranks, shared or not."""
    values = weight.detach()
    return Answer(values.min() == values.max())


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return torch.backends.cpu.get_cpu_capability()
    return device.type


def _is_compared(weight: torch.Tensor) -> bool:
    """A DTensor is left out, since each rank has another shard of it."""
    if not weight.requires_grad or not tensor_info.has_plain_data(weight):
        return False
    return weight.is_floating_point() and weight.numel() > 0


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
