"""Tells apart the three causes of "Trying to backward through the graph a second time"."""

from gradsan.kinds.common import losses
from gradsan.kinds.common.reuse.deciding import Reuse
from gradsan.model import plan
from gradsan.model.events import Call, ZeroGrad
from gradsan.model.graph import LINEAR_OPS, VIEW_OPS, Node, State
from gradsan.model.scene import Scene
from gradsan.model.site import Stack


def find_reuse(scene: Scene) -> Reuse | None:
    """The failed call has itself freed the nodes that it got through, so only older ones count."""
    freers: dict[Node, Call] = {}
    before = scene.call.freed_before
    for node in plan.order(scene.graph, scene.inputs, accumulates=scene.call.accumulates):
        if not node.saves or (before is not None and node.sequence not in before):
            continue
        if (
            node.has(State.FREED)
            and node.reads_saves is not False
            and (freer := _freer(scene, node))
        ):
            freers[node] = freer
    if not freers:
        return None
    certain = [node for node in freers if node.ran_in is freers[node]]
    # Only some calls are walked. In a chain over many steps, the same lines were freed in the later ones too.
    known = {(node.stack, freers[node].stack) for node in certain}
    spent = [node for node in freers if (node.stack, freers[node].stack) in known] or list(freers)
    return Reuse(scene, freers[spent[0]], spent)


def _freer(scene: Scene, node: Node) -> Call | None:
    if node.ran_in is not None and not node.ran_in.retains:
        return node.ran_in
    history = scene.history
    usual = history.freers.get(node.site) if node.site else None
    able = [
        call
        for call in _calls_since(scene, node.born)
        if call is not scene.call
        and call.leaves is None
        and not call.retains
        and (node.sequence <= call.top_sequence or call.thread != scene.call.thread)
    ]
    if not able and usual and history.calls and node.born < history.calls[0].index:
        return Call(node.born, node.step or 0, usual)  # too long ago to be remembered
    return next((call for call in able if call.stack == usual), next(iter(able), None))


def _calls_since(scene: Scene, born: int) -> list[Call]:
    calls = scene.history.calls
    if not calls or born < calls[0].index > 0:
        return []
    first = max(born - calls[0].index, 0)
    return [calls[i] for i in range(first, min(first + 32, len(calls)))]


def cause(reuse: Reuse) -> str:
    call, earlier = reuse.scene.call, reuse.earlier
    if not reuse.across_steps:
        return "shared-graph"
    is_state = (reuse.is_remade or _is_built_over_steps(reuse)) and not reuse.root_is_spent
    if call.cell is not None and call.cell != earlier.cell and not _looped_in_its_cell(reuse):
        return "carried-state" if is_state else "shared-graph"
    if earlier.stack == call.stack and (_goes_through_layers(reuse) or trains_peers(reuse)):
        return "shared-graph"
    if reuse.is_left_over:
        return "computed-once"
    if is_state:
        return "carried-state"
    if earlier.stack == call.stack and not reuse.updated and _is_one_step(reuse):
        return "shared-graph"
    if _is_handed_to_a_helper(reuse):
        return "shared-graph"
    return "computed-once"


def _is_built_over_steps(reuse: Reuse) -> bool:
    """Whether the value's line has computed it from its own result of an earlier step, as for a running mean."""
    newest = reuse.frontier[0]
    if not newest.stack:
        return False
    step = reuse.step_of(newest)
    below = [node for node in reuse.scene.graph.below([newest]) if not node.leaf]
    return any(node.stack == newest.stack and reuse.step_of(node) < step for node in below)


def _looped_in_its_cell(reuse: Reuse) -> bool:
    earlier = reuse.earlier
    alike = [
        call
        for call in reuse.scene.history.calls
        if (call.stack, call.cell) == (earlier.stack, earlier.cell)
    ]
    return len(alike) > 1


def _goes_through_layers(reuse: Reuse) -> bool:
    """A loop over layers, each with a loss, looks like one over time, but uses other weights in each round."""
    graph, old = reuse.scene.graph, set(reuse.old_graph)
    if reuse.updated:
        return False
    made = {node.stack for node in reuse.frontier}
    again = [
        node for node in graph.nodes if node.stack in made and node not in old and not node.leaf
    ]
    weights = {
        leaf.identity
        for leaf in graph.leaves(again, lambda node: node not in old)
        if leaf.is_parameter
    }
    return bool(weights) and not weights & {leaf.identity for leaf in reuse.sources}


def _is_one_step(reuse: Reuse) -> bool:
    """Whether a loop of backward calls with no update between them serves one step: rows of a Jacobian, or heads."""
    graph, frontier = reuse.scene.graph, set(reuse.frontier)
    new = [
        node
        for node in graph.below(graph.root_nodes, lambda n: n not in frontier)
        if node not in frontier
    ]
    if not reuse.scene.call.accumulates or all(
        node.op in VIEW_OPS | LINEAR_OPS | {"Index", "Mul"} for node in new
    ):
        return True
    if not any(leaf.optimizers for leaf in reuse.sources):
        return False
    sources = {leaf.identity for leaf in reuse.sources}
    if sources & reuse.cleared or any(
        leaf.written_after >= reuse.earlier.index for leaf in reuse.sources
    ):
        return False  # an optimizer such as L-BFGS takes several steps of its own inside one step()
    # Gradient accumulation looks the same. There each round makes its own forward pass through the weights.
    return sources.isdisjoint(
        leaf.identity for leaf in reuse.other_leaves
    ) or _is_made_after_clearing(reuse)


def _is_made_after_clearing(reuse: Reuse) -> bool:
    """Whether the step had begun, by clearing the gradients of the value's weights, when the value was made."""
    made, sources = reuse.frontier[0], {leaf.identity for leaf in reuse.sources}
    clearings = [
        event for event in reuse.scene.history.traced(ZeroGrad, made.born) if event.leaves & sources
    ]
    return bool(clearings) and clearings[-1].sequence <= made.sequence


def _is_handed_to_a_helper(reuse: Reuse) -> bool:
    """Whether two losses were built from the value, each at a place of its own, and then given to one helper.

    A helper that is a whole step, and is called several times by hand, uses the value itself.
    """
    _, way = reuse.callers
    users = [user for _, user in reuse.crossings if user]
    return bool(way) and not any(user.stack[-len(way) :] == way for user in users)


def trains_peers(reuse: Reuse) -> bool:
    """Whether the call's loop goes over networks that all have a part in the shared value, and steps one a round."""
    graph, optimizers = reuse.scene.graph, reuse.scene.history.optimizers
    owners = {number for leaf in reuse.sources for number in leaf.optimizers}
    if not reuse.stepped or not reuse.stepped < owners:
        return False
    waiting, old = owners - reuse.stepped, set(reuse.old_graph)

    def lines(numbers: set[int]) -> set[Stack]:
        """Those that built these optimizers or ran their networks. Peers are built or run by the same lines."""
        layers = losses.users(graph, lambda leaf: bool(leaf.optimizers & numbers)) & old
        built = {optimizers[number].stack for number in numbers if number in optimizers}
        return built | {node.stack for node in layers}

    return not lines(reuse.stepped).isdisjoint(lines(waiting))
