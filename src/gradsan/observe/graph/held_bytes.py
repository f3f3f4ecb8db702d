"""How much memory each round of a loop adds to the graphs that a variable holds."""

from collections import Counter
from collections.abc import Iterable, Iterator

import torch

from gradsan._torch import nodes
from gradsan.model.graph import Node, State
from gradsan.model.held import HeldGraphs
from gradsan.observe.graph.snapshot import Snapshot

_STEPS_TO_SPARE_ONE = 4


def count(
    held: HeldGraphs, taken: Snapshot, tensors: list[torch.Tensor], *, is_sampled: bool
) -> None:
    """Fills in the bytes of `held`. `tensors` are the variable's own."""
    described = [node for node in taken.graph.nodes if node.leaf or node.inputs]
    settled = described
    settled_rounds = held.rounds
    steps = {node.step for node in taken.graph.nodes if not node.leaf}
    if len(steps) >= _STEPS_TO_SPARE_ONE and not held.unused:
        # The newest step is left out: its backward call may have yet to free its saves.
        under_way = (None, max(step or 0 for step in steps))
        settled = [node for node in described if node.leaf or node.step not in under_way]
        settled_rounds -= 1
    settled_rounds = max(settled_rounds, 1)

    saved = _storages(taken, settled)
    total: float = sum(saved.values())
    if is_sampled and len(described) < len(taken.graph.nodes):
        total = _estimate(taken, settled, settled_rounds)
    held.bytes_per_round = round(total / settled_rounds)

    rounds = max(held.rounds, 1)
    own = dict(map(nodes.storage_of, tensors))
    unsaved = sum(size for storage, size in own.items() if storage not in saved)
    held.own_bytes_per_round = round(sum(own.values()) / rounds)
    held.all_bytes_per_round = held.bytes_per_round + round(unsaved / rounds)


def _estimate(taken: Snapshot, sample: list[Node], rounds: int) -> float:
    """The bytes of all rounds. What the rounds share is counted once, with the oldest."""
    oldest_root = min(taken.graph.root_nodes, key=lambda node: node.sequence)
    oldest = taken.graph.below([oldest_root])
    oldest_bytes = sum(_storages(taken, oldest).values())
    later_bytes = sum(_storages(taken, [*oldest, *sample]).values()) - oldest_bytes
    later = set(sample).difference(oldest)
    nodes_by_step = Counter(node.step for node in later if not node.leaf)
    later_rounds = nodes_by_step.total() / max(nodes_by_step.values()) if nodes_by_step else 1
    return oldest_bytes + later_bytes / later_rounds * (rounds - 1)


def _storages(taken: Snapshot, among: Iterable[Node]) -> dict[int | None, int]:
    """The size of each storage that these nodes keep alive, other than those of parameters."""
    sizes: dict[int | None, int] = {}
    for node in among:
        for save in node.saves:
            if save.state is not State.FREED and not save.is_parameter:
                sizes[save.storage] = save.bytes
        sizes.update(map(nodes.storage_of, _unsaved_tensors(taken, node)))
    return sizes


def _unsaved_tensors(taken: Snapshot, node: Node) -> Iterator[torch.Tensor]:
    """A leaf's node holds the leaf, and a custom Function's holds the attributes of its ctx."""
    live = taken.live[node.index]
    if node.leaf and not node.leaf.is_parameter:
        yield taken.variable(node)
    elif isinstance(live, nodes.CustomNode):
        yield from filter(torch.is_tensor, vars(live).values())
