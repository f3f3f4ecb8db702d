"""Whether a carried value is a state, to be detached, or collects the loss, to be emptied."""

from collections.abc import Iterable

from gradsan.kinds.common import losses
from gradsan.kinds.common.reuse.deciding import Reuse
from gradsan.model.graph import Node
from gradsan.model.holder import Holder


def collects_the_loss(reuse: Reuse) -> bool:
    """Whether the variable collects the very terms that are trained, like a sum of losses."""
    top = set(losses.top(reuse.scene.graph))
    are_terms = all(node in top and losses.is_scalar(node) for node in reuse.frontier)
    if are_terms and all(node.op == "Add" and reuse.was_run(node) for node in reuse.frontier):
        return True
    if not _is_in_growing_list(reuse):
        return False
    return are_terms or _trains_only_through_entries(reuse)


def _trains_only_through_entries(reuse: Reuse) -> bool:
    """True for a list of log-probabilities, from which the whole loss is built."""
    graph = reuse.scene.graph
    sites = {node.site for node in reuse.frontier}
    old = set(reuse.old_graph)
    for node in graph.above(reuse.frontier):
        if node.site in sites and node not in old:
            return False  # new entries are computed from old ones, as a state is
    beside_entries = graph.leaves(graph.root_nodes, lambda node: node.site not in sites)
    return not any(map(losses.is_trained, beside_entries))


def _is_in_growing_list(reuse: Reuse) -> bool:
    """Whether the old entries are still in a list, beside new ones."""
    return not _lists_holding(reuse.frontier).isdisjoint(_lists_holding(reuse.new_ops))


def _lists_holding(nodes: Iterable[Node]) -> set[str]:
    names = set()
    for node in nodes:
        for holder in node.holders:
            for depth, part in enumerate(holder.parts):
                if part.container in ("list", "deque"):
                    names.add(str(Holder(holder.root, holder.parts[:depth])))
    return names
