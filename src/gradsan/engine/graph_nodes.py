"""A look at live graphs on the caller's behalf, and the nodes that results are made of."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gradsan._torch import hiding
from gradsan.model.graph import Node, Save, State, describe_save, saved_bytes
from gradsan.model.site import Site
from gradsan.observe import stacks
from gradsan.observe.graph import snapshot
from gradsan.observe.graph.snapshot import Snapshot
from gradsan.observe.heap import holders
from gradsan.report.pictures.sketch import variable_of

MOST_LINES = 40


def callers_heap() -> holders.Heap:
    return holders.search(stacks.users_frames(sys._getframe()), holders.QUESTION)  # noqa: SLF001


def look(outputs: Sequence[Any], also: Iterable[Any] = ()) -> Snapshot:
    """A snapshot with the names of the caller's variables."""
    with hiding.unobserved():
        taken = snapshot.take(outputs, also=also)
        taken.name_from(callers_heap())
    return taken


@dataclass(frozen=True, slots=True, repr=False)
class SavedTensor:
    name: str
    state: str
    """live, freed, modified, or packed (behind saved-tensor hooks)."""
    shape: tuple[int, ...] | None
    bytes: int
    is_parameter: bool

    def __repr__(self) -> str:
        return describe_save(
            Save(self.name, State(self.state), self.shape, None, self.bytes, self.is_parameter)
        )


class GraphNode:
    """A node of the graph, as plain data: it keeps nothing alive."""

    __slots__ = ("_node",)

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def name(self) -> str:
        """As PyTorch calls it, such as MulBackward0."""
        return self._node.name

    @property
    def variable(self) -> str | None:
        return variable_of(self._node)

    @property
    def source(self) -> Site | None:
        """Where it was made, if that was watched."""
        return None if self._node.leaf else self._node.site

    @property
    def saves(self) -> list[SavedTensor]:
        return [
            SavedTensor(save.name, save.state.value, save.shape, save.bytes, save.is_parameter)
            for save in self._node.saves
        ]

    @property
    def saved_bytes(self) -> int:
        return saved_bytes([self._node])

    def __repr__(self) -> str:
        text = self.name.removeprefix("torch::autograd::")
        if self.variable:
            text += f" (`{self.variable}`)"
        if self.source:
            text += f" at {self.source}"
        return text


def abridged(items: Sequence[Any], line: Any) -> list[str]:
    """A line for each item, or for those at both ends."""
    if len(items) <= MOST_LINES:
        return [line(item) for item in items]
    half = MOST_LINES // 2
    return [
        *map(line, items[:half]),
        f"  ... {len(items) - MOST_LINES:,} more ...",
        *map(line, items[-half:]),
    ]


def why_blocked(node: Node) -> str:
    for save in node.saves:
        if save.state is State.MODIFIED:
            return f"its saved `{save.name}` has been overwritten in place"
    call = node.ran_in
    if call and call.stack:
        return f"{call.api} at {call.stack[0]} has freed what it saved"
    return "an earlier backward pass has freed what it saved"
