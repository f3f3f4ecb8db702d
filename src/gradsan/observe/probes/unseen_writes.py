"""Reports a saved tensor that was changed through .data or NumPy, which autograd's own check does not see."""

import sys
from collections import defaultdict
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple, cast

import torch

from gradsan._torch import nodes, saves
from gradsan.model.graph import op_of
from gradsan.model.probed import UnseenWrite
from gradsan.model.site import Stack
from gradsan.observe import stacks
from gradsan.observe.device import Answer
from gradsan.observe.graph.backward import Backward
from gradsan.observe.graph.numbering import Numbering
from gradsan.observe.graph.records import record_of
from gradsan.observe.probes.base import Probe
from gradsan.observe.weights.fingerprints import Fingerprint

Way = Literal["data=", "data", "numpy"]
_MOST_OPENINGS = 256
_UNREAD_SAVES = ("running_mean", "running_var")
"""Batch norm saves these, and does not read them while it trains."""


class _Opening(NamedTuple):
    """The program got a way to write to a tensor unseen."""

    sequence: int
    stack: Stack
    way: Way
    values: Fingerprint
    size: int


class UnseenWriteProbe(Probe):
    events = (UnseenWrite,)
    subject = "writes through .data"

    def install(self, undo: ExitStack) -> None:
        self._openings: defaultdict[object, list[_Opening]] = defaultdict(list)
        self._count = 0
        self._calls = 0
        self._asked: list[tuple[Answer, UnseenWrite]] = []
        self.recorder.tracer.listeners |= dict.fromkeys(
            ("data=", "data", "numpy"), self.guarded(self._note_opening)
        )

    def _note_opening(self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if self._calls != self.history.begun:
            self._calls, self._count = self.history.begun, 0
            self._openings.clear()
        tensor = arguments[0]
        # Changing an activation through .data is how some straight-through estimators are written.
        if self._count >= _MOST_OPENINGS or not nodes.has_plain_data(tensor) or not tensor.is_leaf:
            return
        # A library that shards or offloads weights puts them back while backward runs.
        stack, library = stacks.caller(sys._getframe())  # noqa: SLF001
        if (
            self.recorder.sampler.threads.is_single
            and tensor.is_floating_point()
            and library is None
        ):
            self._count += 1
            with nodes.unobserved():
                opening = _Opening(
                    nodes.next_sequence(),
                    stack,
                    cast(Way, name),
                    Fingerprint(tensor),
                    tensor.numel(),
                )
            self._openings[id(tensor) if name == "data=" else _memory_key(tensor)].append(opening)

    def before_walked_call(self, backward: Backward) -> None:
        if self._openings and self._calls == backward.call.index:
            numbering = Numbering(self.history)
            for node in backward.running:
                self._check(node, backward, numbering)
        while self._asked and (has_changed := self._asked[0][0].value) is not None:
            write = self._asked.pop(0)[1]
            if has_changed:
                self.emit(write)

    def _check(self, node: nodes.LiveNode, backward: Backward, numbering: Numbering) -> None:
        made = numbering.sequence(node)
        for save, tensor in saves.read(node, probe=False):
            if tensor is None or save.name in _UNREAD_SAVES or not nodes.has_plain_data(tensor):
                continue
            known = [
                *self._openings.get(id(tensor), ()),
                *self._openings.get(_memory_key(tensor), ()),
            ]
            later = sorted(
                (one for one in known if one.sequence > made), key=lambda one: one.sequence
            )
            now = Fingerprint(tensor) if later and later[0].size == tensor.numel() else None
            # If the version has moved, PyTorch raises by itself.
            if (
                now
                and now.is_comparable(later[0].values)
                and now.version == later[0].values.version
            ):
                write = next((one for one in later if one.way == "data="), later[-1])
                record = record_of(node)
                saved = record.stack if record else ()
                event = UnseenWrite(
                    backward.call,
                    saved,
                    op_of(node.name()),
                    write.stack,
                    write.way,
                    save.is_parameter,
                )
                self._asked.append((now.differs_from(later[0].values), event))


def _memory_key(tensor: torch.Tensor) -> tuple[int, int, int]:
    """The same for a weight and its transpose, which is what a linear layer saves."""
    return nodes.storage_of(tensor)[0], int(tensor.storage_offset()), tensor.numel()
