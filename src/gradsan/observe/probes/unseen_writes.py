"""Reports a saved tensor that was changed through .data or NumPy.

Autograd's own check goes by a tensor's version, which such a write leaves as it is. So the values
are noted when the program takes such an alias, and compared before the backward pass.
"""

import sys
from collections import defaultdict
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple, cast

import torch

from gradsan._torch import hiding, nodes, saves, tensor_info
from gradsan.model.graph import op_of
from gradsan.model.probed import UnseenWrite
from gradsan.model.site import Stack
from gradsan.observe import stacks
from gradsan.observe.device import AwaitingAnswers
from gradsan.observe.graph.backward import Backward
from gradsan.observe.graph.numbering import Numbering
from gradsan.observe.graph.records import stack_of
from gradsan.observe.probes.base import Probe
from gradsan.observe.weights.fingerprints import Fingerprint

Route = Literal["data=", "data", "numpy"]
_MOST_ALIASES = 256
_UNREAD_SAVES = ("running_mean", "running_var")
"""Batch norm saves these, and does not read them while it trains."""


class _Alias(NamedTuple):
    """The program got a means of writing to a tensor that autograd does not see."""

    sequence: int
    stack: Stack
    route: Route
    values: Fingerprint
    size: int


class UnseenWriteProbe(Probe):
    events = (UnseenWrite,)
    subject = "writes through .data"

    def install(self, undo: ExitStack) -> None:
        self._aliases: defaultdict[object, list[_Alias]] = defaultdict(list)
        """Those taken since the last backward call."""
        self._count = 0
        self._calls_begun = 0
        self._writes = AwaitingAnswers[UnseenWrite]()
        listener = self.guarded(self._note_alias)
        self.recorder.tracer.listeners |= dict.fromkeys(("data=", "data", "numpy"), listener)

    def _note_alias(self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if self._calls_begun != self.history.begun:
            self._calls_begun = self.history.begun
            self._count = 0
            self._aliases.clear()
        tensor = arguments[0]
        if self._count >= _MOST_ALIASES or not tensor_info.has_plain_data(tensor):
            return
        # Changing an activation through .data is how some straight-through estimators are written.
        if not tensor.is_leaf or not tensor.is_floating_point():
            return
        # A library that shards or offloads weights puts them back while backward runs.
        stack, library = stacks.caller(sys._getframe())  # noqa: SLF001
        if library is not None:
            return
        self._count += 1
        with hiding.unobserved():
            values = Fingerprint(tensor)
        alias = _Alias(nodes.next_sequence(), stack, cast(Route, name), values, tensor.numel())
        key = id(tensor) if name == "data=" else _memory_key(tensor)  # `.data =` swaps the memory
        self._aliases[key].append(alias)

    def before_walked_call(self, backward: Backward) -> None:
        # Each thread numbers its nodes by itself, so with several their order is not known.
        is_ordered = self.recorder.sampler.threads.is_single
        if is_ordered and self._aliases and self._calls_begun == backward.call.index:
            numbering = Numbering(self.history)
            for node in backward.running:
                self._check(node, backward, numbering.sequence(node))
        for write in self._writes.confirmed():
            self.emit(write)

    def _check(self, node: nodes.LiveNode, backward: Backward, sequence: float) -> None:
        for save, tensor in saves.read(node, probe=False):
            if (
                tensor is None
                or save.name in _UNREAD_SAVES
                or not tensor_info.has_plain_data(tensor)
            ):
                continue
            aliases = self._aliases_after(sequence, tensor)
            if not aliases or aliases[0].size != tensor.numel():
                continue
            before = aliases[0].values
            now = Fingerprint(tensor)
            # If the version has moved, PyTorch raises by itself.
            if not now.is_comparable(before) or now.version != before.version:
                continue
            assignments = [alias for alias in aliases if alias.route == "data="]
            blamed = assignments[0] if assignments else aliases[-1]
            write = UnseenWrite(
                backward.call,
                stack_of(node),
                op_of(node.name()),
                blamed.stack,
                blamed.route,
                save.is_parameter,
            )
            self._writes.add(now.differs_from(before), write)

    def _aliases_after(self, sequence: float, tensor: torch.Tensor) -> list[_Alias]:
        """Oldest first."""
        aliases = self._aliases.get(id(tensor), []) + self._aliases.get(_memory_key(tensor), [])
        later = [alias for alias in aliases if alias.sequence > sequence]
        return sorted(later, key=lambda alias: alias.sequence)


def _memory_key(tensor: torch.Tensor) -> tuple[int, int, int]:
    """The same for a weight and its transpose, which is what a linear layer saves."""
    return tensor_info.storage_of(tensor)[0], int(tensor.storage_offset()), tensor.numel()
