"""Tells apart the three causes of "Trying to backward through the graph a second time".

carried-state: each step computes the value from that of the step before.
computed-once: the value is made once, and every step uses it.
shared-graph: two calls of one step go through the same graph.
"""

from gradsan.kinds.common import losses
from gradsan.kinds.common.reuse.deciding import Reuse
from gradsan.model import plan
from gradsan.model.events import Call, ZeroGrad
from gradsan.model.graph import LINEAR_OPS, VIEW_OPS, Node, State
from gradsan.model.scene import Scene
from gradsan.model.site import Stack

_MOST_CALLS_SEARCHED = 32
_SELECTING_OPS = VIEW_OPS | LINEAR_OPS | {"Index", "Mul"}
"""The ops that pick or weight the outputs of a graph, as for one row of a Jacobian."""


def find_reuse(scene: Scene) -> Reuse | None:
    """The freed nodes of the failed call's graph, and the call that freed them, if it was seen."""
    freed_by: dict[Node, Call] = {}
    for node in plan.order(scene.graph, scene.inputs, accumulates=scene.call.accumulates):
        if _needs_freed_saves(node, scene.call):
            freer = _freer(scene, node)
            if freer:
                freed_by[node] = freer
    if not freed_by:
        return None
    # Only walked calls show for certain what they freed. In a chain over many steps, the same lines
    # of backward calls have freed the nodes of the same lines in the other steps too.
    certain_lines = set()
    for node, freer in freed_by.items():
        if node.ran_in is freer:
            certain_lines.add((node.stack, freer.stack))
    spent = list(freed_by)
    if certain_lines:
        spent = [node for node in spent if (node.stack, freed_by[node].stack) in certain_lines]
    return Reuse(scene, freed_by[spent[0]], spent)


def _needs_freed_saves(node: Node, failed: Call) -> bool:
    if not node.has(State.FREED) or node.reads_saves is False:
        return False
    # The failed call has itself freed the nodes that it got through. Those do not count.
    return failed.freed_before is None or node.sequence in failed.freed_before


def _freer(scene: Scene, node: Node) -> Call | None:
    """The call that freed the node's saved tensors. It is a guess if that call was not walked."""
    if node.ran_in is not None and not node.ran_in.retains:
        return node.ran_in
    history = scene.history
    usual_line = history.freers.get(node.site) if node.site else None
    candidates = [c for c in _calls_since(scene, node.born) if _may_have_freed(c, node, scene.call)]
    for call in candidates:
        if call.stack == usual_line:
            return call
    if candidates:
        return candidates[0]
    if usual_line and history.calls and node.born < history.calls[0].index:
        return Call(node.born, node.step or 0, usual_line)  # too long ago to be remembered
    return None


def _may_have_freed(call: Call, node: Node, failed: Call) -> bool:
    if call is failed or call.was_walked or call.retains:
        return False
    # Each thread numbers its nodes on its own.
    return call.thread != failed.thread or node.sequence <= call.top_sequence


def _calls_since(scene: Scene, index: int) -> list[Call]:
    """The first calls from this index on. Empty if the history no longer reaches back to it."""
    calls = scene.history.calls
    if not calls:
        return []
    first = max(index, 0) - calls[0].index
    if first < 0:
        return []
    last = min(first + _MOST_CALLS_SEARCHED, len(calls))
    return [calls[i] for i in range(first, last)]


def cause(reuse: Reuse) -> str:
    """The kind that the error belongs to."""
    if not reuse.across_steps:
        return "shared-graph"
    is_state = _is_state(reuse)
    if _spans_notebook_cells(reuse):
        return "carried-state" if is_state else "shared-graph"
    is_same_line = reuse.earlier.stack == reuse.scene.call.stack
    if is_same_line and _loops_over_parts_of_a_model(reuse):
        return "shared-graph"
    if reuse.is_left_over:
        return "computed-once"
    if is_state:
        return "carried-state"
    if is_same_line and not reuse.updated and _is_one_step(reuse):
        return "shared-graph"
    if _is_handed_to_a_helper(reuse):
        return "shared-graph"
    return "computed-once"


def _is_state(reuse: Reuse) -> bool:
    if reuse.root_is_spent:
        return False
    return reuse.is_remade or _is_built_over_steps(reuse)


def _is_built_over_steps(reuse: Reuse) -> bool:
    """Whether the value's line computed it from its own earlier result, as for a running mean."""
    newest = reuse.frontier[0]
    if not newest.stack:
        return False
    step = reuse.step_of(newest)
    for node in reuse.scene.graph.below([newest]):
        if not node.leaf and node.stack == newest.stack and reuse.step_of(node) < step:
            return True
    return False


def _spans_notebook_cells(reuse: Reuse) -> bool:
    """Whether the earlier call was made by another cell, and not in a loop."""
    earlier = reuse.earlier
    cell = reuse.scene.call.cell
    if cell is None or cell == earlier.cell:
        return False
    calls = reuse.scene.history.calls
    rounds = sum((call.stack, call.cell) == (earlier.stack, earlier.cell) for call in calls)
    return rounds <= 1


def _loops_over_parts_of_a_model(reuse: Reuse) -> bool:
    return _goes_through_layers(reuse) or trains_peers(reuse)


def _goes_through_layers(reuse: Reuse) -> bool:
    """Whether the loop goes over layers, each with a loss of its own.

    That looks like a loop over time, but it uses other weights in each round.
    """
    if reuse.updated:
        return False
    graph = reuse.scene.graph
    old = set(reuse.old_graph)
    lines = {node.stack for node in reuse.frontier}
    remade = [node for node in reuse.new_ops if node.stack in lines]
    new_leaves = graph.leaves(remade, lambda node: node not in old)
    new_weights = {leaf.identity for leaf in new_leaves if leaf.is_parameter}
    return bool(new_weights) and new_weights.isdisjoint(reuse.source_ids)


def _is_one_step(reuse: Reuse) -> bool:
    """Whether a loop of backward calls with no update between them serves a single step.

    Examples are the rows of a Jacobian, and the heads of one network.
    """
    if not reuse.scene.call.accumulates or _only_selects_outputs(reuse):
        return True
    if not reuse.source_optimizers:
        return False
    if reuse.source_ids & reuse.cleared or any(map(reuse.was_written, reuse.sources)):
        return False  # an optimizer such as L-BFGS takes several steps of its own inside one step()
    # Gradient accumulation looks the same, but each of its rounds uses the weights afresh.
    if reuse.source_ids.isdisjoint(reuse.other_ids):
        return True
    return _is_made_after_clearing(reuse)


def _only_selects_outputs(reuse: Reuse) -> bool:
    graph = reuse.scene.graph
    frontier = set(reuse.frontier)
    reached = graph.below(graph.root_nodes, lambda node: node not in frontier)
    return all(node.op in _SELECTING_OPS for node in set(reached) - frontier)


def _is_made_after_clearing(reuse: Reuse) -> bool:
    """Whether the value was made inside the step, after the last zero_grad() of its weights."""
    value = reuse.frontier[0]
    for zero_grad in reversed(reuse.scene.history.traced(ZeroGrad, value.born)):
        if zero_grad.leaves & reuse.source_ids:
            return zero_grad.sequence <= value.sequence
    return False


def _is_handed_to_a_helper(reuse: Reuse) -> bool:
    """Whether two losses were built from the value, and then given to one helper in turn.

    A helper that is a whole step, and is called from several lines, uses the value itself.
    """
    _, callers = reuse.callers
    if not callers:
        return False
    for crossing in reuse.crossings:
        if crossing.user and crossing.user.stack[-len(callers) :] == callers:
            return False
    return True


def trains_peers(reuse: Reuse) -> bool:
    """Whether the loop goes over networks that all feed the shared value, and steps one a round."""
    if not reuse.stepped < reuse.source_optimizers:
        return False
    waiting = reuse.source_optimizers - reuse.stepped
    # Peers are built by the same line, or run by the same line.
    return not _lines_of(reuse.stepped, reuse).isdisjoint(_lines_of(waiting, reuse))


def _lines_of(optimizers: set[int], reuse: Reuse) -> set[Stack]:
    """The lines that built these optimizers, or ran their networks in the old graph."""
    built = reuse.scene.history.optimizers
    lines = {built[number].stack for number in optimizers & built.keys()}
    layers = losses.users(reuse.scene.graph, lambda leaf: bool(leaf.optimizers & optimizers))
    lines.update(node.stack for node in layers.intersection(reuse.old_graph))
    return lines
